"""Products inside a ragged call's function."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import evtc
from tests.api.grouped.common import SIZES, by_rows, check_ragged, ends, marked, ragged_operands
from tests.api.grouped.test_pytorch import leaves
from tests.gradients import check_against, gradients_of, leaves_like
from tests.pytorch.common import assert_same, compiled
from tests.support import poisoned, randn, said

N, K, RANK = 48, 64, 16


def lora(y, x, a, b):
    return y + (x @ a.T) @ b.T


def two_layers(y, w, bias, gate):
    return F.linear(F.gelu(y), w, bias) * gate


def sized_by_others(y, x, w, v):
    z = x @ w.view(-1, y.unflatten(1, (2, -1)).flatten(1).shape[1])
    return (y * z.softmax(-1)).view(z.shape) @ v.view(z.shape[1], -1) + torch.arange(z.shape[1] // 6)


def counted(y, w):
    return (y / max(len(y), 1) + evtc.rows(y).to(y.dtype) / 64) @ (w * len(y))


def shared_twice(y, w):
    z = y.tanh() @ w
    return z, y + z @ w.T, z, w @ w.T


# A function; the shape of each argument in one group; and which results are stacked.
CASES = {
    "lora": (lora, [("T", K), (RANK, K), (N, RANK)], ()),
    "two_layers": (two_layers, [(40, N), (40,), ("T", 1)], ()),
    "merged": (lambda y, x, a, b: y + x @ (b @ a).T, [("T", K), (RANK, K), (N, RANK)], ()),
    "gram": (lambda y, x: (y.T @ x, y + (y.T @ y).mean(0)), [("T", 24)], (0,)),
    "mixed_rows": (lambda y, x: x @ (x.T @ y), [("T", 24)], ()),
    "turned": (lambda y, w: (w @ y.T).relu().T, [(40, N)], ()),
    "vectors": (lambda y, v, t: (y * (y @ v)[:, None], t @ y), [(N,), ("T",)], (1,)),
    "einsum": (lambda y, w: torch.einsum("tn,mn->tm", y, w), [(40, N)], ()),
    "heads": (lambda y, w: torch.stack([h @ w for h in y.unflatten(1, (2, -1)).unbind(1)], 1), [(N // 2, 8)], ()),
    "parts": (lambda y, u, v: evtc.linear(y, (u, v), F.silu), [(8, N), (16, N)], ()),
    "batches": (lambda y, u, v: y + (u @ v).sum((0, 1)), [(5, 8), (3, 8, N)], ()),
    "statistic": (lambda y, w: y * (y.sum(0) @ w), [(N, N)], ()),
    "no_accumulator": (lambda y, x, w: (x * y.new_ones(len(y), 1)) @ w.flip(0), [("T", 24), (24, 8)], ()),
    "sizes": (sized_by_others, [("T", 24), (24 * N,), (N * 8,)], ()),
    "counted": (counted, [(N, 8)], ()),
    "detached": (lambda y, w: y.detach() @ w + y @ w.detach().abs(), [(N, 8)], ()),
    "shared_twice": (shared_twice, [(N, 8)], (3,)),
}


def example(name, kind, device, dtype, sizes=SIZES, spare=3):
    """`kind` is repeated over the arguments that have no rows."""
    _, shapes, _ = CASES[name]
    a, b, offs = ragged_operands(sizes, N, K, device, dtype, spare=spare)
    kinds = "".join("r" if shape[0] == "T" else kind[i % len(kind)] for i, shape in enumerate(shapes))
    whole = [{"r": (len(a), *s[1:]), "g": (len(sizes), *s), "a": s}[k] for s, k in zip(shapes, kinds, strict=True)]
    return [a, b, offs, *(randn(*shape, device=device, dtype=dtype, scale=0.25) for shape in whole)], kinds


def calls(name, kinds):
    """Ours and the oracle."""
    fn, _, stacked = CASES[name]

    def ours(a, b, offs, *args):
        own = [evtc.per_group(x) if kind == "g" else x for x, kind in zip(args, kinds, strict=True)]
        return evtc.grouped_gemm(a, b, fn, *own, offs=offs)

    def plain(y, u, v):
        return F.silu(F.linear(y, torch.cat([u, v])))

    return ours, lambda a, b, offs, *args: by_rows(plain if name == "parts" else fn, a, b, offs, args, kinds, stacked)


@pytest.mark.parametrize("kind", "ag")
@pytest.mark.parametrize("name", ["lora", "two_layers"])
def test_a_second_product_keeps_the_promise(name, kind, device):
    inputs, kinds = example(name, kind, device, torch.bfloat16)
    check_ragged(CASES[name][0], *inputs, kinds=kinds)


@pytest.mark.parametrize("name", ["merged", "gram"])
def test_products_with_no_rows_keep_the_promise(name, device):
    inputs, kinds = example(name, "g", device, torch.bfloat16)
    check_ragged(CASES[name][0], *inputs, kinds=kinds, stacked=CASES[name][2])


def test_weights_side_by_side_keep_the_promise():
    inputs, kinds = example("parts", "g", "cpu", torch.bfloat16)
    check_against(*calls("parts", kinds), *inputs)


@pytest.mark.parametrize("kind", ["a", "ga"])
@pytest.mark.parametrize("name", CASES)
def test_every_form(name, kind):
    inputs, kinds = example(name, kind, "cpu", torch.float64, (5, 0, 9))
    ours, theirs = calls(name, kinds)
    with poisoned():
        assert_same(evtc.fuse(ours) if kind == "ga" else ours, theirs, *leaves(inputs))


def random_function(draw):
    """Its source, and each result's shape. `y`, `x` and `z` have rows, and `u`, `v` and `w` have none."""
    shapes = {"y": ("T", 6), "x": ("T", 4), "z": ("T", 6), "u": (6, 4), "v": (4, 4), "w": (6, 6)}
    lines = ["def fn(y, x, z, u, v, w):"]
    while len(lines) < 11:
        (p, s), (q, t) = draw.choices([*shapes.items()], range(1, len(shapes) + 1), k=2)
        forms = [(f"{p}.T", s[::-1]), (f"{p}.sin() * len({q})", s), (f"{p}.sum(0, True) / 4", (1, s[1]))]
        forms = (
            [(f"{p} @ {q} / 4", (s[0], t[1]))] * (s[1] == t[0])
            + [(f"{p}.T @ {q} / 4", (s[1], t[1]))] * (s[0] == t[0])
            + [(f"{p} * {q} + y.sum()", s)] * (t in (s, (1, s[1])))
            + draw.sample(forms, int(draw.random() < 0.3))
        )
        if forms and (form := draw.choice(forms))[1] != ("T", "T"):
            shapes[name := f"t{len(lines)}"] = form[1]
            lines.append(f"    {name} = {form[0]}")
    results = [name for name in shapes if shapes[name][1] != "T"][-3:]
    return "\n".join([*lines, f"    return {', '.join(results)}"]), [shapes[name] for name in results]


@pytest.mark.parametrize("number", range(8))
def test_random_functions(number):
    draw = random.Random(number)
    (source, results), scope = random_function(draw), {}
    exec(source, scope)
    kinds, stacked = "rr" + "".join(draw.choices("ag", k=3)), [i for i, s in enumerate(results) if s[0] != "T"]
    a, b, offs = ragged_operands((5, 0, 9), 6, 8, "cpu", torch.float64, spare=2)
    shapes = [
        (16, 4),
        (16, 6),
        *((3,) * (k == "g") + s for k, s in zip(kinds[2:], [(6, 4), (4, 4), (6, 6)], strict=True)),
    ]

    def ours(a, b, x, z, *args):
        return evtc.grouped_gemm(a, b, source, evtc.per_row(x), evtc.per_row(z), *marked(args, kinds[2:]), offs=offs)

    inputs = leaves([a, b, *(torch.randn(shape, dtype=torch.float64) for shape in shapes)])
    want = gradients_of(
        lambda a, b, *args: by_rows(scope["fn"], a, b, offs, args, kinds, stacked), inputs, weights := []
    )
    with poisoned():
        assert_close(gradients_of(ours, inputs, weights), want, msg=lambda text: f"{text}\n{source}")


@pytest.mark.parametrize("total", [0, 1, RANK, N, K])
@pytest.mark.parametrize("name", ["lora", "mixed_rows"])
def test_rows_that_equal_another_size(name, total):
    inputs, kinds = example(name, "a", "cpu", torch.float64, (total // 2, 0, total - total // 2), spare=0)
    assert_same(*calls(name, kinds), *leaves(inputs))


def test_one_row_that_a_product_sums_over_must_be_marked():
    (a, b, offs, x), _ = example("mixed_rows", "a", "cpu", torch.float64, (0, 1), spare=0)
    with pytest.raises(evtc.OperandError, match="has one row"):
        evtc.grouped_gemm(a, b, lambda y, x: (y + x.sum(1, keepdim=True), x.T @ x), x, offs=offs)


def test_ragged_k():
    a, b, w, v = (torch.randn(shape) for shape in [(12, 20), (20, 8), (3, 8, 6), (5, 12)])
    check_ragged(lambda y, w, v: v @ (y.tanh() @ w), a, b, ends([7, 0, 11], "cpu"), w, v, kinds="ga")


@pytest.mark.parametrize("name", ["lora", "two_layers"])
def test_padding_rows_reach_nothing(name):
    inputs, kinds = example(name, "a", "cpu", torch.float32, (5, 0, 9))
    ours, weights = calls(name, kinds)[0], []
    clean = gradients_of(ours, leaves_like(inputs), weights)
    for x in (x for x in (*inputs, *weights) if len(x) == 17):
        x[14:] = torch.nan
    assert_close(gradients_of(ours, leaves_like(inputs), weights), clean, rtol=0, atol=0)


def test_one_mask_on_both_sides_of_a_product():
    def fn(y, w):
        mask = F.dropout(torch.ones_like(y))
        return mask, (y * mask) @ w * mask

    (a, b, offs), w = ragged_operands(SIZES, N, K, "cpu", torch.float64), torch.randn(N, N, dtype=torch.float64)
    mask, got = evtc.grouped_gemm(a, b, fn, w, offs=offs)
    assert 0.9 < mask.mean() < 1.1
    assert_close(got, (evtc.grouped_gemm(a, b, offs=offs) * mask) @ w * mask)


def test_out_may_be_an_inner_products_operand():
    (a, b, offs), w = ragged_operands(SIZES, K, K, "cpu", torch.float64), torch.randn(K, K, dtype=torch.float64)
    x = torch.randn_like(a)
    want = by_rows(torch.addmm, a, b, offs, [x, w], "ra")
    assert_close(evtc.grouped_gemm(a, b, torch.addmm, x, w, offs=offs, out=x), want)


def test_autocast():
    inputs, kinds = example("lora", "ga", "cpu", torch.float32)
    ours = calls("lora", kinds)[0]
    want = ours(*(x.bfloat16() if x.is_floating_point() else x for x in inputs))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ours(*inputs), want)


@pytest.mark.parametrize("name", ["lora", "sizes"])
def test_compiled_once_for_any_rows(name):
    ours, theirs = calls(name, example(name, "ga", "cpu", torch.float64)[1])
    traced, counter = compiled(ours, dynamic=True)
    for sizes in (SIZES, (9, 0, 0, 150, 2)):
        assert_same(traced, theirs, *leaves(example(name, "ga", "cpu", torch.float64, sizes)[0]))
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", "ag")
def test_lora_is_three_products_and_copies_nothing(kind):
    (a, b, offs, *args), kinds = example("lora", kind, "cpu", torch.bfloat16)
    built = evtc.GroupedGemm(lora, arch="sm_90a").compile(a, b, *marked(args, kinds), offs=offs)
    assert [each.name.split("_")[-2] for each in built.kernels] == ["hopper", "stream"] * 3
    assert "copies" not in repr(built)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda y, w: y @ y.T, "cuts across the rows"),
        (lambda y, w: y.unflatten(1, (2, 6)) @ w[:6], "cannot have batch dimensions"),
        (lambda y, w: y @ w.T, r"\(rows, 12\) and \(5, 12\) cannot be multiplied"),
        (lambda y, w: evtc.linear_cross_entropy(y, w.T, y.argmax(1) % 5), "cannot call linear_cross_entropy"),
    ],
)
def test_refusals_point_at_the_line(fn, message):
    a, b, offs = ragged_operands([2, 7], 12, 8, "cpu", torch.float32)
    with pytest.raises(evtc.EpilogueError, match=said(message)) as caught:
        evtc.grouped_gemm(a, b, fn, torch.ones(12, 5), offs=offs)
    assert caught.value.origin.line == fn.__code__.co_firstlineno
