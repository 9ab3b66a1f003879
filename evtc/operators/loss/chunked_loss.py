"""A linear layer and its cross-entropy in three GEMMs, all of which run in the forward, on a chunk of rows at a time.

The first stores unnormalized probabilities, `exp(logit - reference)`, with 0 for the target. No pass has to normalize
them: each row's factor, its `share`, goes into `x` for the weight's gradient, and is applied to the input's afterwards.
Both products are kept in float32. The backward scales them by the loss's gradient and adds the targets' own terms,
which are most of each gradient and are never rounded on the way.

The reference is the target's logit. Where that lets a row's sum grow too large, the device computes the row again
against the greatest logit. If that is common in the first chunk, it finds all later rows' greatest logits beforehand.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evtc.compiler.operands import allows_tf32
from evtc.compiler.options import MULTIPROCESSORS
from evtc.frontend.spec import PerGroup
from evtc.ir.node import compute_dtype
from evtc.ir.shapes import ROWS, Shape
from evtc.operators.loss import chunk_kernels as kernels
from evtc.operators.loss.chunk_kernels import BLOCK
from evtc.operators.loss.cross_entropy import PITCH, TILE, Loss, Machine, Needs, add_product
from evtc.operators.loss.tape import Tape
from evtc.operators.ragged.group import MAX_GROUPS

_FEWEST_ROWS = 1024  # in a chunk: with fewer, reading and writing the weight's sum takes longer than its GEMM
_LEAST_WORK = 2**35  # multiplications in a chunk's GEMM: with fewer, the host cannot keep up
_SLACK = 4 * 2**20  # bytes: four large tensors live at once, and PyTorch may give each a block 1 MiB too large


class Saved(NamedTuple):
    """What the forward leaves for the backward, in float32. Only the sums that it reads are computed."""

    share: Tensor  # (M, 1)
    chosen: Tensor  # (M, 1): the gradient of the target's logit
    norm: Tensor  # (): what the reduction multiplies each row by
    of_x: Tensor
    of_weight: Tensor  # its classes are whole blocks, as are the bias's
    of_bias: Tensor


def saved_shapes(x: Shape, weight: Shape) -> list[Shape]:
    (m, k), n = x, (weight[0] + BLOCK - 1) // BLOCK * BLOCK
    return [(m, 1), (m, 1), (), (m, k), (n, k), (n,)]


def suits(reduction: str, x: Any, weight: Any, needs: Needs) -> bool:
    """Whether this form is valid, given `suits_numbers`, and on Hopper fits its memory and is the faster one."""
    if reduction == "none" and any(needs[1:]):  # a sum over rows needs each row's gradient
        return False
    # float16 lacks the range for unnormalized probabilities. TF32 would copy them, to transpose them.
    has_range = x.dtype == torch.bfloat16 or (x.dtype == torch.float32 and not allows_tf32())
    is_small = weight.shape[0] < BLOCK * MAX_GROUPS and 2 * x.shape[0] < ROWS
    return has_range and is_small and chunk_rows(x, weight, needs) > 0


def suits_numbers(smoothing: Any, has_softcap: bool) -> Any:
    """Smoothing's term is subtracted after the products: it must be the same for every class, and cancel little."""
    return smoothing <= (0 if has_softcap else 0.5)


def tile_width(machine: Machine) -> int:
    """The fewest classes that a tile of the logits has. Each leaves a float32 for every row."""
    return 128 if machine is None or machine[0] == "sm_90a" else 64


def chunk_rows(x: Any, weight: Any, needs: Needs, machine: Machine = None) -> int:
    """0 where no chunk that is worth its launches fits.

    All that a step holds beside the gradients must stay under a quarter of the logits' bytes.
    """
    (m, k), n, itemsize, (of_x, of_weight, _) = x.shape, weight.shape[0], x.dtype.itemsize, needs
    multiprocessors, tile = machine[1] if machine else MULTIPROCESSORS["sm_90a"], tile_width(machine)

    def waves(height: int) -> float:
        """Of the tiles that make the input's gradient. Few tiles split K."""
        tiles = math.ceil(height / TILE[0]) * math.ceil(k / TILE[1])
        return math.ceil(tiles / multiprocessors) if tiles > multiprocessors else 1 / (multiprocessors // tiles)

    def cost(height: int) -> float:
        count = math.ceil(m / height)
        return of_x * ((count - 1) * waves(height) + waves(m - (count - 1) * height)) + count / 16

    def held_by(height: int) -> int:
        """A chunk's result, and the largest of what comes and goes: split-K's sums, scaled rows and tiles' maxima."""
        passing = multiprocessors * math.prod(TILE) * 4, height * k * itemsize, (m - height) * n * 4 // tile
        return height * (n + -n % PITCH) * itemsize + max(passing)

    gradients = (of_x * m + of_weight * n) * k
    room = m * n * itemsize // 4 - 4 * (gradients + n) - 32 * m - _SLACK  # and eight numbers a row
    if not k or room < ((2 * k + 2 * BLOCK if of_weight else k) * itemsize + 32) * m:  # what the backward gathers
        return 0
    room += gradients * itemsize  # which do not exist until the backward
    fewest = max(_FEWEST_ROWS if of_weight else _FEWEST_ROWS // 2, _LEAST_WORK // (n * k))
    heights = (height for height in range(256, m // 4, 256) if height >= fewest and held_by(height) <= room)
    return min(heights, key=cost, default=0)


def forward(tape: Tape, loss: Loss, needs: Needs) -> Sequence[Tensor]:
    """The loss, and then `Saved`."""
    x, weight, bias, classes = tape.operand(loss.x), loss.weight, loss.bias, len(loss.weight)
    index = _classes(tape, loss)
    own = tape.gather(weight, index), None if bias is None else tape.gather(bias, index)[:, None]
    largest, headroom = tape.stream(kernels.largest, weight)
    target, logit, slope, counts, reference, limit = tape.stream(
        kernels.targets, x, *own, loss.target[:, None], largest, loss.softcap, loss.ignore_index, classes
    )
    others = tape.empty(logit.dtype, len(x), 1, name="others")
    shapes = zip(Saved._fields[3:], saved_shapes(x.shape, weight.shape)[3:], strict=True)
    sums = [tape.empty(compute_dtype(x.dtype), *shape, name=name) for name, shape in shapes]
    _chunks(tape, loss._replace(x=x, target=target), [others, reference, logit, counts, limit], headroom, sums, needs)
    mean = None
    if loss.smoothing:
        mean = None if bias is None else tape.stream(kernels.mean_bias, bias)
        mean = tape.stream(kernels.dot, x, tape.stream(kernels.column_means, weight), mean)
    options = loss.smoothing, loss.reduction, loss.dtype
    return *tape.stream(kernels.finish, others, reference, logit, counts, slope, mean, *options), *sums


def _classes(tape: Tape, loss: Loss) -> Tensor:
    """The targets, with some class for each that has none."""
    return tape.library("clamp.out", loss.target, 0, len(loss.weight) - 1, out=tape.empty(torch.int64, len(loss.x)))


def _chunks(
    tape: Tape, loss: Loss, by_row: Sequence[Tensor], headroom: Tensor, sums: Sequence[Tensor], needs: Needs
) -> None:
    """Fills `sums`, and the first of `by_row`: each row's unnormalized sum. It may change the second, the reference."""
    x, weight, bias, cap, classes = loss.x, loss.weight, loss.bias, loss.softcap, len(loss.weight)
    height = chunk_rows(x, weight, needs, tape.machine) or _FEWEST_ROWS  # a traced program keeps its form at any size
    for each, is_needed in zip(sums[1:], needs[1:], strict=True):
        if is_needed and (classes % BLOCK or not len(x)):
            tape.library("zero_.default", each[classes if len(x) else 0 :])
    of_x, of_weight, of_bias = sums[0], sums[1][:classes], sums[2][:classes]
    unnormalized = tape.empty(x.dtype, min(height, len(x)), classes + -classes % PITCH, name="unnormalized_probs")[
        :, :classes
    ]
    one_group = weight.mT[None]  # so that the device decides how many rows are computed, which may be none
    for start in range(0, len(x), height):
        part, wanted, *row, limit = (each[start : start + height] for each in (x, loss.target, *by_row))
        (others, reference, logit, _), args, unnormalized = row, (bias, cap, wanted), unnormalized[: len(part)]
        *_, end = tape.product(
            kernels.unnormalized_probs, part, weight.mT, *args, reference, logit, limit, out=(unnormalized, others)
        )
        if start == 0 and len(x) > height:
            later, targets, references, logits = (each[height:] for each in (x, loss.target, *by_row[1:3]))
            count = tape.stream(kernels.rows_to_search, others, limit, len(later))
            tape.spans(
                kernels.greatest, later, one_group, count, bias, cap, targets, logits, headroom, out=(references,)
            )
        tape.spans(kernels.greatest, part, one_group, end, *args, logit, headroom, out=(reference,))
        tape.spans(kernels.unnormalized_again, part, one_group, end, *args, reference, out=(unnormalized, others))
        if needs[1]:
            scaled = tape.stream(kernels.scale_rows, part, *row)
            tape.product(add_product, unnormalized.mT, scaled, of_weight if start else None, out=(of_weight,))
        if needs[2]:
            tape.stream(kernels.add_rows, unnormalized, of_bias if start else None, *row, out=(of_bias,))
        if needs[0]:
            tape.product(add_product, unnormalized, weight, None, out=(of_x[start : start + height],))


def backward(tape: Tape, loss: Loss, g: Tensor, saved: Saved, needs: Needs) -> Sequence[Tensor | None]:
    """`saved` is left as it is, for another backward."""
    x, weight, smoothing, classes = loss.x, loss.weight, loss.smoothing, len(loss.weight)
    found: list[Tensor | None] = [None] * 3
    counted = tape.stream(kernels.is_counted, loss.target[:, None], loss.ignore_index) if smoothing or g.dim() else None
    if needs[0]:
        own = tape.gather(weight, _classes(tape, loss))
        mean = tape.stream(kernels.column_means, weight) if smoothing else None
        args = own, saved.share, saved.chosen, saved.norm, g[:, None] if g.dim() else g, counted, mean, smoothing
        found[0] = tape.stream(kernels.input_gradient, saved.of_x, *args)
    if not any(needs[1:]):
        return found
    order, spread, offs = _by_block(tape, loss, saved.chosen)

    def gradient(total: Tensor, factors: Tensor, gathered: Tensor, dtype: torch.dtype) -> Tensor:
        even = tape.stream(kernels.even_term, factors, counted, smoothing, classes) if smoothing else None
        result, blocks = tape.empty(dtype, *total.shape), (len(offs), BLOCK, gathered.shape[1])
        args = PerGroup(total.view(blocks)), even, g, saved.norm, dtype
        tape.spans(kernels.add_targets, spread.mT, gathered, offs, *args, out=(result.view(blocks),))
        return result[:classes]

    if needs[1]:
        found[1] = gradient(saved.of_weight, x, tape.gather(x, order), weight.dtype)
    if needs[2] and loss.bias is not None:
        ones = tape.library("fill_.Scalar", tape.empty(x.dtype, len(order), 1), 1)
        found[2] = gradient(saved.of_bias, ones[: len(x)], ones, loss.bias.dtype)
    return found


def _by_block(tape: Tape, loss: Loss, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A scatter of rows to their targets as a ragged product, whose order of addition is fixed.

    It gives the rows in the order of their targets' blocks; for each, a one-hot row over its block; and where each
    block's rows end. Every row comes twice, since `chosen` takes two numbers of `x`'s dtype to hold.
    """
    target, rows, count = loss.target, len(loss.target), math.ceil(len(loss.weight) / BLOCK)
    unsorted = tape.stream(kernels.block_of, target[:, None], len(loss.weight))[:, 0]
    blocks, order = tape.empty(unsorted.dtype, rows), tape.empty(torch.int64, rows)
    tape.library("sort.values_stable", unsorted, stable=True, values=blocks, indices=order)
    numbers = tape.library("arange.out", count, out=tape.empty(blocks.dtype, count))
    spread = tape.stream(kernels.spread, tape.gather(chosen, order), tape.gather(target, order)[:, None], loss.x.dtype)
    ends = tape.library("searchsorted.Tensor_out", blocks, numbers, right=True, out=tape.empty(torch.int64, count))
    twice = tape.copy(order[:, None].expand(-1, 2))
    return twice.view(-1), spread.view(-1, BLOCK), tape.library("mul.out", ends, 2, out=ends)
