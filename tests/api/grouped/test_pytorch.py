"""Grouped calls in modules, and in compiled and exported programs, which are held to evtc's eager calls."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import evtc
from tests.api.grouped.common import SIZES, ends, list_operands, ragged_operands, spans
from tests.api.grouped.test_lists import SHAPES, biased
from tests.api.grouped.test_ragged import routed, routed_arguments, shifted, swiglu
from tests.pytorch.common import assert_same, compiled
from tests.support import assert_accurate, randn


def leaves(tensors):
    return [x.requires_grad_() if x.is_floating_point() else x for x in tensors]


def ragged_layer(a, b, offs, bias, weight, scale, residual):
    return evtc.grouped_gemm(a, b, routed, evtc.per_group(bias), weight, scale, residual, offs=offs)


def ragged_inputs(device, sizes=SIZES):
    a, b, offs = ragged_operands(sizes, 40, 72, device, spare=9)
    return leaves([a, b, offs, *routed_arguments(a, b, device)])


def test_ragged_rows_compile_once_for_any_routing_and_rows(device):
    traced, counter = compiled(ragged_layer, dynamic=True)
    for sizes in (SIZES, SIZES[::-1], (9, 0, 0, 150, 2)):
        assert_same(traced, ragged_layer, *ragged_inputs(device, sizes))
    assert counter.frame_count == 1


def test_ragged_k_compiles(device):
    def layer(a, b, offs, bias, scale):
        return evtc.grouped_gemm(a.mT, b, shifted, evtc.per_group(bias), scale, offs=offs)

    tensors = [randn(*shape, device=device) for shape in [(176, 40), (176, 72), (5, 72), (40, 1)]]
    assert_same(compiled(layer)[0], layer, *leaves([*tensors[:2], ends(SIZES, device, torch.int64), *tensors[2:]]))


def test_lists_compile(device):
    def layer(a, b, biases, scales, gain):
        return evtc.grouped_gemm(a, b, biased, biases, scales, gain=gain)

    a, b = map(leaves, list_operands(SHAPES, device))
    biases, gain = leaves(randn(n, device=device) for _, n, _ in SHAPES), torch.tensor(3.0, device=device)
    traced, _ = compiled(layer)
    for scales in ([0.5, 2.0, -1.0], [3.0, 1.0, 0.25]):
        assert_same(traced, layer, a, b, biases, scales, gain)


def test_a_shared_input_compiles_with_a_function_for_each():
    def layer(x, weights, bias):
        functions = [lambda y, b: {"y": F.dropout(y + b), "sum": y.sum(0)}, lambda y, b: F.silu(y), lambda y, b: y * b]
        with torch.autocast("cpu", torch.bfloat16):
            return evtc.grouped_gemm(x, weights, functions, [bias, None, bias])

    x, *weights, bias = leaves(torch.randn(shape) for shape in [(2, 5, 16), (16, 8), (16, 3), (16, 8), (8,)])
    assert_same(compiled(layer)[0], layer, x, weights, bias)


def test_out_compiles():
    def update(a, b, totals, x, w, offs, y):
        evtc.grouped_gemm(x, w, swiglu, offs=offs, out=y)
        return evtc.grouped_gemm(a, b, torch.add, totals, out=[totals[0], None, totals[2]])

    a, b = list_operands(SHAPES, "cpu")
    totals, ragged = [randn(m, n, device="cpu") for m, n, _ in SHAPES], ragged_operands(SIZES, 48, 64, "cpu")
    results = []
    for call in (update, compiled(update)[0]):
        own, y = [total.clone() for total in totals], torch.empty(sum(SIZES), 24, dtype=torch.bfloat16)
        results.append((call(a, b, own, *ragged, y), own, y))
    assert_close(*results)


def test_checkpointing():
    assert_same(
        lambda *inputs: checkpoint(ragged_layer, *inputs, use_reentrant=False), ragged_layer, *ragged_inputs("cpu")
    )


@pytest.mark.parametrize("bias", [False, True])
def test_grouped_linear_is_a_linear_for_each_group(bias):
    layer = evtc.nn.GroupedLinear(5, 64, 48, bias, "swiglu", device="cpu")
    assert layer.weight.shape == (5, 48, 64) and 0.12 < layer.weight.abs().max() <= 0.125
    assert f"num_groups=5, in_features=64, out_features=48, bias={bias}, activation=swiglu" in repr(layer)
    x, offs, parameters = torch.randn(sum(SIZES), 64, device="cpu"), ends(SIZES, "cpu"), list(layer.parameters())

    def stock(x, weight, bias=None):
        each = (F.linear(x[rows], weight[i], None if bias is None else bias[i]) for i, rows in enumerate(spans(offs)))
        return swiglu(torch.cat(list(each)))

    def step(y):
        return y, *torch.autograd.grad(y, parameters, g.to(y.dtype))

    g = randn(len(x), 24, device="cpu")
    want = step(stock(x.double(), *(each.double() for each in parameters)))
    with torch.autocast("cpu", torch.bfloat16):
        ys = layer(x, offs), stock(x, *parameters)
    assert_accurate(step(ys[0]), want, step(ys[1]), floor=2**-8)


@pytest.mark.parametrize("strict", [False, True])
def test_grouped_linear_exports_with_open_rows(strict):
    layer = evtc.nn.GroupedLinear(5, 16, 8, activation="gelu")
    example = torch.randn(sum(SIZES), 16), ends(SIZES, "cpu")
    program = torch.export.export(layer, example, dynamic_shapes=({0: torch.export.Dim("rows")}, None), strict=strict)
    x, offs = torch.randn(20, 16), ends([3, 0, 9, 1, 5], "cpu")
    assert_close(program.module()(x, offs), layer(x, offs))


@pytest.mark.parametrize("trace", [False, True])
def test_a_modules_parameter_is_whole_though_it_has_as_many_rows_as_the_batch(trace):
    norm = torch.nn.Sequential(torch.nn.Unflatten(-1, (2, 4)), torch.nn.LayerNorm((2, 4)))
    torch.nn.init.normal_(norm[1].weight)
    layer, x = evtc.nn.GroupedLinear(2, 5, 8, activation=norm), torch.randn(2, 5)
    got = (compiled(layer)[0] if trace else layer)(x, ends([1, 1], "cpu"))
    assert_close(got, norm((layer.weight @ x[..., None])[..., 0] + layer.bias))


class Tabled(torch.nn.Module):
    def forward(self, x, w, offs, table):
        return evtc.grouped_gemm(x, w, lambda accum, table: accum + table.flatten(), table, offs=offs)


@pytest.mark.parametrize("strict", [False, True])
def test_a_shared_table_leaves_an_exported_programs_rows_open(strict):
    w, table, shapes = torch.randn(2, 5, 8), torch.randn(2, 4), ({0: torch.export.Dim("rows")}, None, None, None)
    example = torch.randn(7, 5), w, ends([3, 4], "cpu"), table
    program = torch.export.export(Tabled(), example, dynamic_shapes=shapes, strict=strict)
    x = torch.randn(2, 5)
    assert_close(program.module()(x, w, ends([1, 1], "cpu"), table), (x[:, None] @ w)[:, 0] + table.flatten())


def test_rows_that_a_mask_selects():
    def layer(x, mask, w, offs, bias):
        return evtc.grouped_gemm(x[mask], w, torch.add, bias, offs=offs)

    inputs = torch.randn(9, 5), torch.arange(9) > 1, torch.randn(2, 5, 8), ends([3, 4], "cpu"), torch.randn(1, 8)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(layer)[0](*inputs), layer(*inputs))


def test_an_unused_results_tensors_get_no_gradient_when_compiled():
    def layer(x, used, unused, bias, scale):
        first, _ = evtc.grouped_gemm(x, [used, unused], F.relu)
        return evtc.gemm(first, used.mT, lambda accum, b, s: (accum + b, accum * s), bias, scale)[0]

    inputs = leaves(torch.randn(shape) for shape in [(3, 5), (5, 4), (5, 4), (5,), (5,)])
    got, want = (torch.autograd.grad(f(*inputs).sum(), inputs, allow_unused=True) for f in (compiled(layer)[0], layer))
    assert [g is None for g in got] == [False, False, True, False, True]
    assert_close(got, want)


def test_lists_of_parameters_and_of_modules():
    weights = torch.nn.ParameterList(torch.randn(5, n) for n in (4, 7))
    functions, x = torch.nn.ModuleList([torch.nn.PReLU(), torch.nn.SiLU()]), torch.randn(3, 5)

    def layer(x):
        return evtc.grouped_gemm(x, weights, functions)

    want = [fn(x @ weight) for fn, weight in zip(functions, weights, strict=True)]
    for call in (layer, compiled(layer)[0], lambda x: evtc.GroupedGemm(functions)(x, weights)):
        assert_close(call(x), want)
