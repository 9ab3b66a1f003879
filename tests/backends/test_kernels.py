"""Each tiling of each kernel, on problems of several tiles for each thread block, with ragged edges."""

import pytest
import torch
import torch.nn.functional as F

import evtc
from tests.support import check, exact, operands, randn

HOPPER = [
    {"tile_m": 128, "tile_n": 192, "pingpong": True, "cluster": 2},
    {"tile_m": 128, "tile_n": 128, "pingpong": True, "cluster": 1, "unroll": 1},
    {"tile_m": 128, "tile_n": 256, "pingpong": False, "cluster": 2},
    {"tile_m": 256, "tile_n": 128, "pingpong": False, "cluster": 1},
    {"tile_m": 192, "tile_n": 96, "pingpong": True, "cluster": 2},
    {"tile_m": 64, "tile_n": 64, "pingpong": True, "cluster": 2, "stages": 2},
    {"tile_m": 64, "tile_n": 128, "pingpong": True, "cluster": 1, "splits": 3},
    {"tile_m": 192, "tile_n": 128, "pingpong": True, "cluster": 1},
]
PORTABLE = [
    {"tile_m": 128, "tile_n": 128},
    {"tile_m": 256, "tile_n": 64, "cluster": 2, "unroll": 4, "stages": 2},
    {"tile_m": 64, "tile_n": 192, "splits": 2},
]
CONFIGS = [{"kernel": "hopper", **c} for c in HOPPER] + [{"kernel": "portable", **c} for c in PORTABLE]
ONE_EACH = [CONFIGS[0], CONFIGS[len(HOPPER)]]


def named(config):
    return "-".join(str(value) for value in config.values())


def plan(fn, config, device):
    if device == "cuda" and config["kernel"] == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    return evtc.Gemm(fn, config=config)


def sizes(device):
    return (2504, 2440, 328) if device == "cuda" else (72, 40, 328)


def every_node(accum, scale, row, col, full):
    y = torch.relu(accum * scale + col) * row + full
    return y, y.float() * 0.5, y.float().sum(0), y.float().amax(1), y.float().square().sum()


def elementwise(accum, row, col, full):
    y = torch.relu(accum + col) * row + full + evtc.rows(accum) % 3 - evtc.cols(accum) % 5
    return y, y.float().T, y.T + 1


@pytest.mark.parametrize(
    ("tile_n", "pingpong", "more", "layout"),
    [(160, False, {}, "rc"), (160, True, {"cluster": 1}, "cr"), (96, False, {"splits": 2}, "rr")],
)
def test_swapped_operands(device, tile_n, pingpong, more, layout):
    config = {"kernel": "hopper", "tile_m": 128, "tile_n": tile_n, "pingpong": pingpong, "swap": True, **more}
    m, n, k = sizes(device)
    args = randn(m, 1, device=device), randn(n, device=device), randn(m, n, device=device)
    check(elementwise, *operands(m, n, k, device, layout=layout), *args, via=plan(elementwise, config, device))


def by_columns(accum, col, full):
    y = torch.relu(accum + col) + full
    return y, y.float() + evtc.rows(accum)


@pytest.mark.parametrize(
    ("m", "width", "pingpong", "cluster"), [(530, 136, False, 2), (283, 144, True, 1), (300, 152, True, 2)]
)
def test_a_swapped_tile_is_no_wider_than_the_rows_need(device, m, width, pingpong, cluster):
    config = {"kernel": "hopper", "tile_m": 128, "tile_n": 160, "pingpong": pingpong, "cluster": cluster, "swap": True}
    n, k = sizes(device)[1:]
    args = *operands(m, n, k, device, layout="rc"), randn(n, device=device), randn(m, n, device=device)
    check(by_columns, *args, via=plan(by_columns, config | {"splits": 1}, device))
    (kernel,) = evtc.Gemm(by_columns, arch="sm_90a", config=config | {"splits": 1}).compile(*args).kernels
    assert f"MMA_64x{width}x16" in kernel.source


def in_pairs(accum):
    return torch.stack([accum.T, accum.T.relu()], -1)


def unchanged(accum):
    return accum


@pytest.mark.parametrize(("fn", "dtype"), [(in_pairs, torch.bfloat16), (unchanged, torch.int8)])
def test_a_swapped_tile_stays_whole_for_wide_stores_and_for_int8(device, fn, dtype):
    config = {"kernel": "hopper", "tile_m": 128, "tile_n": 160, "swap": True, "splits": 1}
    a, b = (torch.randint(-2, 3, (rows, 64), device=device).to(dtype) for rows in (536, 200))
    assert torch.equal(plan(fn, config, device)(a, b.T).double(), fn(a.double() @ b.double().T))
    (kernel,) = evtc.Gemm(fn, arch="sm_90a", config=config).compile(a, b.T).kernels
    assert "MMA_64x160x" in kernel.source


def logistic(accum, x):
    return (accum + x).sigmoid(), F.silu(accum + x)


def test_a_sigmoid_is_right_far_into_its_tails(device):
    x = torch.cat([torch.linspace(-88, 30, 997), torch.tensor([-200, 0, 200])]).view(25, 40).to(device)
    found = evtc.gemm(torch.zeros(25, 8, device=device), torch.zeros(8, 40, device=device), logistic, x)
    for got, want in zip(found, logistic(0, x.double()), strict=True):
        torch.testing.assert_close(got, want.float(), rtol=1e-6, atol=1e-44)
    assert found[0][-1, -3:].tolist() == [0, 0.5, 1]


def halves(accum, bias):
    gate, up = (accum + bias).chunk(2, -1)
    return F.silu(gate) * up


def alternating(accum, full):
    even, odd = accum[..., ::2] + full[..., ::2], accum[..., 1::2] * full[..., 1::2]
    return torch.stack([odd - even, even], -1).flatten(-2)


def unequal(accum):
    heads, rest = accum.split([256, accum.shape[-1] - 256], -1)
    return F.layer_norm(heads.unflatten(-1, (-1, 64)), (64,)), rest.sigmoid()


@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_every_kind_of_node(device, config):
    m, n, k = sizes(device)
    args = randn(m, 1, device=device), randn(n, device=device), randn(m, n, device=device)
    check(every_node, *operands(m, n, k, device), 0.75, *args, via=plan(every_node, config, device))


def scaled_by(accum, full):
    return accum * full


@pytest.mark.parametrize("k", [40, 328])
@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_a_tensor_that_is_read_ahead_can_be_overwritten_behind(device, config, k):
    """With a K of 40, the mainloop has only its first step."""
    (m, n, _), run = sizes(device), plan(scaled_by, config, device)

    def in_place(a, b, full):
        full = full.clone()
        return run(a, b, full, out=full)

    check(scaled_by, *operands(m, n, k, device), randn(m, n, device=device), via=in_place)


@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_gating_with_both_operands_transposed(device, config):
    m, n, k = sizes(device)
    a, b = operands(m, 2 * n, k, device, layout="cr")
    check(halves, a, b, randn(2 * n, device=device), via=plan(halves, config, device))


@pytest.mark.parametrize("layout", ["rc", "rr"])
@pytest.mark.parametrize("config", [*ONE_EACH, CONFIGS[1]], ids=named)
def test_alternating_columns(device, config, layout):
    m, n, k = sizes(device)
    a, b = operands(m, n, k, device, torch.float16, layout=layout)
    check(alternating, a, b, randn(m, n, device=device, dtype=a.dtype), via=plan(alternating, config, device))


@pytest.mark.parametrize("config", [*ONE_EACH, CONFIGS[2]], ids=named)
def test_segments_of_different_shapes_in_a_batch(device, config):
    m, n, k = sizes(device)
    a, b = operands(m // 2, 256 + n, k, device, batch=(2,))
    check(unequal, a, b, via=plan(unequal, config, device))


def with_reductions(y):
    return y, y.float().logsumexp(1), y.float().sum(0)


def two_parts(accum):
    return with_reductions(torch.sub(*accum.chunk(2, -1)))


def interleaved_parts(accum):
    return with_reductions(accum[:, ::2] - accum[:, 1::2])


@pytest.mark.parametrize(
    ("fn", "parts", "tile_m"), [(with_reductions, 1, 192), (two_parts, 2, 64), (interleaved_parts, 2, 128)]
)
def test_operands_that_end_beside_a_tile_or_half_of_one_in_a_cluster(device, fn, parts, tile_m):
    """A tile's lines past the end are not loaded, and here they hold an earlier call's NaN."""
    config = {"kernel": "hopper", "tile_m": tile_m, "tile_n": 64 * parts, "pingpong": True, "cluster": 2, "splits": 1}
    run = plan(fn, config, device)
    nans = [x.fill_(torch.nan) for x in operands(24 * tile_m + 1, 705 * parts, 800, device)] if device == "cuda" else []

    def after_nans(a, b):
        if nans:
            run(*nans)
        return run(a, b)

    rows = [7, tile_m - 1, tile_m + 1, 2 * tile_m - 1, 2 * tile_m + 1, 3 * tile_m + 1]
    for m, n in zip(rows * 2, [33, 63, 65, 95, 97, 127, 129, 97, 33, 63, 65, 95], strict=True):
        check(fn, *operands(m, n * parts, 200, device), via=after_nans)


def guessed(accum, top, bottom, square, score):
    one = accum.float()
    quotient, root, capped = one * top / bottom, (one * square).sqrt(), (one * score * 0.25).tanh()
    return quotient, root, capped, quotient * root + capped * top


INF, NAN = torch.inf, torch.nan
RARE = [
    *({"top": x} for x in (0.0, -0.0, 1e-40, INF, NAN)),
    *({"bottom": x} for x in (0.0, -0.0, 1e-40, 3e38, -INF, NAN)),
    *({"top": x, "bottom": y} for x, y in [(0.0, 0.0), (3e-40, 1e-40), (3e38, 0.5), (3e38, 2e38), (1e-30, 1e10)]),
    *({"square": x} for x in (0.0, -0.0, 1e-40, -1e-40, -1.0, 3e38, INF, NAN)),
    *({"score": x} for x in (-0.0, 1e-40, 2.21, -9.0, 1e30, -INF, NAN)),
]


@pytest.mark.parametrize("config", [CONFIGS[1], ONE_EACH[1]], ids=named)
def test_one_rare_argument_is_right_and_changes_no_bit_of_the_others(device, config):
    run, shape, row, col = plan(guessed, config, device), (128, 128), 21, 37
    a, b = (torch.full(shape, x, device=device, dtype=torch.bfloat16) for x in (1, 1 / 128))
    usual = {name: torch.rand(shape, device=device) + 0.5 for name in ("top", "bottom", "square", "score")}
    before = torch.stack(run(a, b, **usual))
    for rare in RARE:
        args = {name: x.clone() for name, x in usual.items()}
        for name, value in rare.items():
            args[name][row, col] = value
        got, want = torch.stack(run(a, b, **args)), torch.stack(exact(guessed, a, b, **args)[:3]).float()
        torch.testing.assert_close(got[:3], want, rtol=1e-6, atol=3e-45, equal_nan=True, msg=f"{rare}")
        assert ((got[:3].signbit() == want.signbit()) | want.isnan()).all(), rare
        got[:, row, col] = before[:, row, col]
        assert torch.equal(got, before), rare


@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float32])
@pytest.mark.parametrize("kernel", ["hopper", "portable"])
def test_other_operand_types(device, kernel, dtype, layout):
    m, n, k = (1200, 1104, 400) if device == "cuda" else (48, 32, 400)
    check(None, *operands(m, n, k, device, dtype, layout=layout), via=plan(None, {"kernel": kernel}, device))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["rc", "cr"])
@pytest.mark.parametrize("kernel", ["hopper", "portable"])
def test_tf32_rounds_its_operands_to_nearest(kernel, layout, monkeypatch):
    a, b = operands(1200, 1104, 400, "cuda", torch.float32, layout=layout)
    want = a.double() @ b.double()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    error = (plan(None, {"kernel": kernel}, "cuda")(a, b) - want).norm() / want.norm()
    assert 1e-4 < error < 3.5e-4  # truncation gives 7e-4


@pytest.mark.parametrize("config", [{"tile_n": 100}, {"tiles": 2}, {"pingpong": 1}, "ampere", 3])
def test_a_bad_config_is_refused(config):
    with pytest.raises(evtc.OperandError, match="config"):
        evtc.Gemm(None, config=config)
