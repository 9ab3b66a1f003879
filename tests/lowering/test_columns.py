"""Splits, pairs and heads of columns: the right values, from one pass over the product."""

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc import epilogues
from tests.lowering.common import blank, layout, lowered
from tests.support import check, operands, randn

HEAD = 32


def gated_halves(accum, bias):
    gate, up = (accum + bias).chunk(2, -1)
    return F.silu(gate) * up, accum + bias


def gated_pairs(accum, bias):
    x = accum + bias
    return F.silu(x[..., ::2]) * x[..., 1::2], x


def unequal(accum, bias):
    q, k, v = (accum + bias).split([96, 64, 32], -1)
    return q * 0.125, torch.tanh(k), v.mT


def swapped(accum, bias):
    left, right = accum.split([40, 152], -1)
    return torch.cat([right, F.relu(left)], -1) + bias


def maxout(accum, bias):
    return (accum + bias).unflatten(-1, (-1, 2)).amax(-1)


def heads_first(accum, bias):
    return (accum + bias).unflatten(-1, (-1, HEAD)).transpose(-2, -3)


def backwards(accum, bias):
    return accum.flip(-1, -2) + bias


def head_norm(accum, bias):
    return F.layer_norm(accum.unflatten(-1, (-1, HEAD)), (HEAD,)).flatten(-2) + bias


@pytest.mark.parametrize(
    ("fn", "parts"),
    [
        (gated_halves, [2]),
        (gated_pairs, [2]),
        (unequal, [1, 1, 1]),
        (swapped, [1, 1]),
        (maxout, [2]),
        (heads_first, [1]),
        (backwards, [1]),
        (head_norm, [1]),
    ],
)
def test_one_kernel_and_no_temporary(fn, parts, device):
    check(fn, *operands(77, 192, 40, device, batch=(2,)), randn(192, device=device))
    program = lowered(fn, blank(2, 77, 40), blank(40, 192), blank(192))
    assert (layout(program), program.temporaries) == ([parts], ())


@pytest.mark.parametrize(("widths", "parts"), [((96, 96), [2]), ((96, 40, 56), [2, 2])])
def test_a_tuple_of_weights_is_read_where_it_lies(widths, parts, device):
    a, b = operands(77, 192, 40, device)
    check(gated_halves, a, tuple(part.clone() for part in b.split(widths, -1)), randn(192, device=device))
    program = lowered(gated_halves, blank(77, 40), tuple(blank(40, n) for n in widths), blank(192))
    assert (layout(program), program.temporaries) == ([parts], ())


def rotate_half(x, cos, sin):
    left, right = x.chunk(2, -1)
    return x * cos + torch.cat([-right, left], -1) * sin


def attention_inputs(accum, cos, sin, weight):
    q, k, v = (x.unflatten(-1, (-1, HEAD)).transpose(1, 2) for x in accum.split([128, 64, 64], -1))
    return rotate_half(F.rms_norm(q, (HEAD,), weight, 1e-6), cos, sin), rotate_half(k, cos, sin), v


def test_qkv_with_a_head_norm_and_rotary_is_one_kernel(device):
    shapes = [(77, HEAD), (77, HEAD), (HEAD,)]
    check(attention_inputs, *operands(77, 256, 40, device, batch=(2,)), *(randn(*s, device=device) for s in shapes))
    program = lowered(attention_inputs, blank(2, 77, 40), blank(40, 256), *(blank(*s) for s in shapes))
    assert (layout(program), program.temporaries) == ([[2, 2, 1]], ())


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_is_one_segment_whose_heads_share_a(interleaved):
    program = lowered(epilogues.rotary, blank(2, 77, 40), blank(40, 256), blank(77, 32), blank(77, 32), interleaved)
    ((segment,),) = (stage.segments for stage in program.stages)
    assert (segment.sizes, len(segment.b), len(segment.writes)) == ((2, 4, 77, 32), 2, 2)
    assert segment.a.strides[1] == 0


def test_batches_fold_into_rows_where_every_access_allows():
    def sizes(a, argument):
        return lowered(torch.add, a, blank(40, 192), argument).stages[0].segments[0].sizes

    assert sizes(blank(2, 3, 77, 40), blank(192)) == (462, 192)
    assert sizes(blank(2, 3, 77, 40), blank(77, 1)) == (6, 77, 192)
    assert sizes(blank(50, 1, 40), blank(192)) == (50, 192)


def with_its_transpose(accum):
    return accum + accum.T, accum * accum[:1], accum[:, 1:] - accum[:, :-1]


def scrambled(accum):
    return accum.flatten()[5:-40].reshape(44, 45).T * 2


def many_parts(accum):
    return sum(torch.sin(part) for part in accum.chunk(9, -1))


@pytest.mark.parametrize("fn", [with_its_transpose, scrambled, many_parts])
def test_what_no_tile_can_hold_goes_through_memory(fn, device):
    check(fn, *operands(45, 45, 40, device))
    program = lowered(fn, blank(45, 40), blank(40, 45))
    assert layout(program)[0] == [1]
    assert [buffer.dtype for buffer in program.temporaries] == [torch.float32]


def test_outputs_that_are_empty_or_ignore_the_product(device):
    def fn(accum, bias):
        return accum[:0], bias * 2, F.pad(accum, (2, 3))

    check(fn, *operands(45, 40, 40, device), randn(40, device=device))
    assert lowered(None, blank(0, 40), blank(40, 45)).stages == ()


def block_scaled(accum, bias, residual):
    x = (accum.float() + bias + residual + (evtc.cols(accum) % 7)).unflatten(-1, (-1, 32))
    scale = x.abs().amax(-1, keepdim=True)
    return (x / scale).flatten(-2), scale


def heads_of_64(accum, bias, residual):
    q, k, v = (accum + bias).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
    return rotate_half(q, residual[:, :64], residual[:, 64:128]), k * 0.125, v


@pytest.mark.parametrize(("fn", "parts"), [(block_scaled, [3]), (heads_of_64, [4, 2, 2])])
def test_narrow_heads_share_a_tile(fn, parts, device):
    m, n = 4201, 768
    check(fn, *operands(m, n, 40, device, batch=(2,)), randn(n, device=device), randn(m, n, device=device))
    program = lowered(fn, blank(2, m, 40), blank(40, n), blank(n), blank(m, n))
    assert (layout(program), program.temporaries) == ([parts], ())
