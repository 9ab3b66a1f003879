"""A linear layer and its cross-entropy in three GEMMs, all of which run in the forward, on a chunk of rows at a time.

The first stores `odds = exp(logit - reference)`, with 0 for the target. A row of probabilities is a row of odds times
that row's `share`, so no pass has to normalise them: the share goes into `x` for the weight's gradient, and is applied
to the input's afterwards. Both products are kept in float32. The backward scales them by the loss's gradient and adds
the targets' own terms, which are most of each gradient and are never rounded on the way.

The reference is the target's logit. Where that lets a row's odds grow too large, the device computes them again
against the greatest logit. If that is common in the first chunk, it finds all later rows' greatest logits beforehand.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evtc.frontend import TensorSpec
from evtc.frontend.spec import PerGroup
from evtc.ir.node import held
from evtc.ir.shapes import ROWS
from evtc.plans import cross_entropy_odds as kernels
from evtc.plans.cross_entropy import PITCH, TILE, Loss, Needs, Tensors
from evtc.plans.cross_entropy_odds import BLOCK
from evtc.plans.grouped.ragged import MAX_GROUPS
from evtc.plans.internal import Tape
from evtc.plans.operands import allows_tf32, check_tensor, common_device
from evtc.plans.options import MULTIPROCESSORS
from evtc.plans.products import as_operand

_FEWEST_ROWS = 1024  # in a chunk: with fewer, reading and writing the weight's sum takes longer than its GEMM
_LEAST_WORK = 2**35  # multiplications in a chunk's GEMM: with fewer, the host cannot keep up
_NAMES = "input", "linear_weight", "linear_bias", "target"


class Sums(NamedTuple):
    """What the forward leaves for the backward, in float32. A sum that is not needed is empty."""

    share: Tensor  # (M, 1)
    chosen: Tensor  # (M, 1): the gradient of the target's logit
    norm: Tensor  # (): what the reduction multiplies each row by
    of_x: Tensor
    of_weight: Tensor  # its classes are whole blocks, as are the bias's
    of_bias: Tensor


def sum_specs(x: Tensor, weight: Tensor, needs: Needs) -> list[TensorSpec]:
    """Sizes may be symbolic."""
    (m, k), n = x.shape, (weight.shape[0] + BLOCK - 1) // BLOCK * BLOCK
    sums = [shape if needed else (0,) for shape, needed in zip([(m, k), (n, k), (n,)], needs, strict=True)]
    return [TensorSpec(shape, held(x.dtype)) for shape in [(m, 1), (m, 1), (), *sums]]


def suits(reduction: str, x: Tensor, weight: Tensor, needs: Needs) -> bool:
    """Whether this form is valid, fits its memory and is the faster one, given `suits_numbers`."""
    if not any(needs) or (reduction == "none" and any(needs[1:])):  # a sum over rows needs each row's gradient
        return False
    # float16 lacks the range for odds. TF32 would copy them, to transpose them.
    has_range = x.dtype == torch.bfloat16 or (x.dtype == torch.float32 and not allows_tf32())
    is_small = len(weight) < BLOCK * MAX_GROUPS and 2 * len(x) < ROWS
    return has_range and is_small and x.dtype == weight.dtype and chunk_rows(x, weight, needs) > 0


def suits_numbers(loss: Loss) -> bool:
    """Smoothing's term is subtracted after the products: it must be the same for every class, and cancel little."""
    if loss.smoothing > (0.5 if loss.softcap is None else 0):  # noqa: SIM103 (under Dynamo, a branch is a guard)
        return False
    return True


def chunk_rows(x: Tensor, weight: Tensor, needs: Needs) -> int:
    """0 where no chunk that is worth its launches fits."""
    count = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else MULTIPROCESSORS["sm_90a"]
    return _chunk_rows(len(x), *weight.shape, x.itemsize, needs[0], needs[1], count, tile_width(x))


def tile_width(x: Tensor) -> int:
    """The fewest classes that a tile of the logits has. Each leaves a float32 for every row."""
    return 128 if not x.is_cuda or torch.cuda.get_device_properties(x.device).major == 9 else 64


@functools.lru_cache(maxsize=1024)
def _chunk_rows(
    m: int, n: int, k: int, itemsize: int, of_x: bool, of_weight: bool, multiprocessors: int, tile: int
) -> int:
    """All that a step holds beside the gradients must stay under a quarter of the logits' bytes."""

    def waves(height: int) -> float:
        """Of the tiles that make the input's gradient. Few tiles split K."""
        tiles = math.ceil(height / TILE[0]) * math.ceil(k / TILE[1])
        return math.ceil(tiles / multiprocessors) if tiles > multiprocessors else 1 / (multiprocessors // tiles)

    def cost(height: int) -> float:
        count = math.ceil(m / height)
        return of_x * ((count - 1) * waves(height) + waves(m - (count - 1) * height)) + count / 16

    def held_by(height: int) -> int:
        """A chunk's odds, and the largest of what comes and goes: split-K's sums, scaled rows and tiles' maxima."""
        passing = multiprocessors * math.prod(TILE) * 4, height * k * itemsize, (m - height) * n * 4 // tile
        return height * (n + PITCH) * itemsize + max(passing)

    gradients = (of_x * m + of_weight * n) * k
    room = m * n * itemsize // 4 - 4 * gradients - 64 * m - 2**21
    if not k or room < (2 * k + 2 * BLOCK if of_weight else k) * m * itemsize:  # what the backward gathers
        return 0
    room += gradients * itemsize  # which do not exist until the backward
    fewest = max(_FEWEST_ROWS if of_weight else _FEWEST_ROWS // 2, _LEAST_WORK // (n * k))
    heights = (height for height in range(256, m // 4, 256) if height >= fewest and held_by(height) <= room)
    return min(heights, key=cost, default=0)


def forward(loss: Loss, tensors: Tensors, needs: Needs) -> tuple[Tensor, Sums]:
    given = [(name, each) for name, each in zip(_NAMES, tensors, strict=True) if each is not None]
    for name, each in given:
        check_tensor(name, each)
    common_device(given, len(given))
    x, weight, bias, target = tensors = _resolved(tensors)
    height = chunk_rows(x, weight, needs) or _FEWEST_ROWS  # a compiled program keeps its form for other sizes
    tape = Tape((loss, needs, height), tensors)
    with torch.no_grad(), torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        x, target, classes, smoothing = as_operand(x), target[:, None], len(weight), loss.smoothing or None
        index = target[:, 0].clamp(0, classes - 1)
        own = weight.index_select(0, index), None if bias is None else bias.index_select(0, index)[:, None]
        target, logit, slope, counts, reference, limit = tape.stream(
            kernels.targets, x, *own, target, loss.softcap, loss.ignore_index, classes
        )
        del own
        others = torch.empty_like(logit)
        sums = [x.new_empty(spec.shape, dtype=spec.dtype) for spec in sum_specs(x, weight, needs)[3:]]
        by_row = [others, reference, logit, counts, limit]
        _chunks(tape, (x, weight, bias, target), by_row, loss.softcap, sums, needs, height)
        mean = None
        if smoothing:
            mean = None if bias is None else tape.stream(kernels.mean_bias, bias)
            mean = tape.stream(kernels.dot, x, _mean(tape, weight), mean)
        options = smoothing, loss.reduction, loss.dtype
        result, *by_row = tape.stream(kernels.finish, others, reference, logit, counts, slope, mean, *options)
        return result, Sums(*by_row, *sums)


def _chunks(
    tape: Tape,
    tensors: Tensors,
    by_row: Sequence[Tensor],
    cap: float | None,
    sums: list[Tensor],
    needs: Needs,
    height: int,
) -> None:
    """Fills `sums`, and the first of `by_row`: the sum of each row's odds. It may change the second, the reference."""
    (x, weight, bias, target), classes = tensors, len(tensors[1])
    for each in sums[1:] if classes % BLOCK or not len(x) else ():
        each[classes if len(x) else 0 :].zero_()
    of_x, of_weight, of_bias = sums[0], sums[1][:classes], sums[2][:classes]
    odds, b = x.new_empty(min(height, len(x)), classes + -classes % PITCH)[:, :classes], weight.mT
    one_group, sizes = b[None], [min(height, len(x) - start) for start in range(0, len(x), height)]
    chunks = zip(*(each.split_with_sizes(sizes) for each in (x, target, *by_row)), strict=True)
    for number, (part, wanted, *row, limit) in enumerate(chunks):
        (others, reference, logit, _), start, args = row, number * height, (bias, cap, wanted)
        odds = odds if sizes[number] == sizes[0] else odds[: sizes[number]]
        *_, end = tape.product(
            kernels.cross_entropy_odds, part, b, *args, reference, logit, limit, out=(odds, others, None)
        )
        if number == 0 and len(sizes) > 1:
            later, targets, references, logits = (each[height:] for each in (x, target, *by_row[1:3]))
            count = tape.stream(kernels.rows_to_search, others, limit, len(later))
            tape.spans(kernels.greatest, later, one_group, count, bias, cap, targets, logits, out=(references,))
        tape.spans(kernels.greatest, part, one_group, end, *args, logit, out=(reference,))
        tape.spans(kernels.odds_again, part, one_group, end, *args, reference, out=(odds, others))
        if needs[1]:
            scaled = tape.stream(kernels.scale_rows, part, *row)
            tape.product(kernels.add_product, odds.mT, scaled, of_weight if number else None, out=(of_weight,))
            del scaled
        if needs[2]:
            tape.stream(kernels.add_rows, odds, of_bias if number else None, *row, out=(of_bias,))
        if needs[0]:
            tape.product(kernels.add_product, odds, weight, None, out=(of_x[start : start + height],))


def backward(loss: Loss, g: Tensor, tensors: Tensors, sums: Sums, needs: Needs) -> list[Tensor | None]:
    """The gradients that are needed of `x`, the weight and the bias. `sums` is left as it is, for another backward."""
    x, weight, bias, target = tensors = _resolved(tensors)
    g = g.resolve_neg()
    tape = Tape((loss, needs), [*tensors, g, *sums])
    found: list[Tensor | None] = [None] * 3
    classes, smoothing = len(weight), loss.smoothing or None
    with torch.no_grad(), torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        counted = target[:, None] != loss.ignore_index if smoothing or g.dim() else None
        if needs[0]:
            own, mean = weight.index_select(0, target.clamp(0, classes - 1)), _mean(tape, weight) if smoothing else None
            args = own, sums.share, sums.chosen, sums.norm, g[:, None] if g.dim() else g, counted, mean, smoothing
            found[0] = tape.stream(kernels.input_gradient, sums.of_x, *args)
            del own, args
        if not any(needs[1:]):
            return found
        order, spread, offs = _by_block(tape, target, sums.chosen, classes, x.dtype)

        def gradient(total: Tensor, factors: Tensor, gathered: Tensor, like: Tensor) -> Tensor:
            even = tape.stream(kernels.even_term, factors, counted, loss.smoothing / classes) if smoothing else None
            args = PerGroup(total.view(len(offs), BLOCK, -1)), even, g, sums.norm, like.dtype
            result = tape.spans(kernels.add_targets, spread.mT, gathered, offs, *args).view(total.shape)[:classes]
            return result if like.dim() == 1 or like.stride(1) == 1 else torch.empty_like(like).copy_(result)

        if needs[1]:
            found[1] = gradient(sums.of_weight, x, x.index_select(0, order), weight)
        if needs[2] and bias is not None:
            ones = x.new_ones(len(order), 1)
            found[2] = gradient(sums.of_bias, ones[: len(x)], ones, bias)
        return found


def _by_block(
    tape: Tape, target: Tensor, chosen: Tensor, classes: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """A scatter of rows to their targets as a ragged product, whose order of addition is fixed.

    It gives the rows in the order of their targets' blocks; for each, a one-hot row over its block; and where each
    block's rows end. Every row comes twice, since `chosen` takes two numbers of `dtype` to hold.
    """
    blocks, order = tape.stream(kernels.block_of, target[:, None], classes).view(-1).sort(stable=True)
    numbers = torch.arange(math.ceil(classes / BLOCK), dtype=blocks.dtype, device=target.device)
    spread = tape.stream(kernels.spread, chosen.index_select(0, order), target.index_select(0, order)[:, None], dtype)
    ends = torch.searchsorted(blocks, numbers, right=True)
    return order[:, None].expand(-1, 2).flatten(), spread.view(-1, BLOCK), 2 * ends


def _mean(tape: Tape, x: Tensor) -> Tensor:
    return tape.stream(kernels.column_means, x)


def _resolved(tensors: Tensors) -> Tensors:
    x, weight, bias, target = tensors
    return x.resolve_neg(), weight.resolve_neg(), None if bias is None else bias.resolve_neg(), target.resolve_neg()
