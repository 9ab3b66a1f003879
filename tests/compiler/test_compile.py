"""`plan.compile`, which needs no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.tools.bench.functions import gelu_slope
from tests.support import operands, randn


def bias_gelu(accum, bias):
    return F.gelu(accum + bias)


def build(m=4096, n=4096, k=1024, dtype=torch.bfloat16, arch="sm_90a", layout="rc", **options):
    plan = evtc.Gemm(bias_gelu, arch=arch, **options)
    return plan.compile(*operands(m, n, k, "meta", dtype, layout=layout), randn(n, device="meta"))


def sources(compiled):
    return tuple(kernel.source for kernel in compiled.kernels)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_every_architecture_compiles_without_spills(arch):
    (kernel,) = build(arch=arch).kernels
    assert kernel.cubin.startswith(b"\x7fELF") and f"'{arch}'" in kernel.log
    assert "bias_gelu" in kernel.name and kernel.name in kernel.source
    assert 0 < kernel.registers <= 255 and kernel.spill_bytes == 0


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_dtype_compiles_without_spills(arch, dtype):
    kernels = build(dtype=dtype, arch=arch).kernels
    assert kernels and not any(kernel.spill_bytes for kernel in kernels)


def test_sm_90_means_sm_90a():
    assert sources(build(arch="sm_90")) == sources(build(arch="sm_90a"))


def test_the_report_names_the_kernel_and_any_copy():
    build()
    plain, odd = build(), build(k=1023)
    assert all(text in str(plain) for text in ("bias_gelu", "bfloat16[4096, 4096]", "registers", "cache hit"))
    assert "copies" not in str(plain) and "copies" in str(odd)


def test_all_layouts_and_an_expanded_argument_need_no_copy():
    for layout in ("rr", "cr", "cc"):
        assert "copies" not in str(build(layout=layout))
    bias = randn(4096, device="meta").expand(4096, 4096)
    expanded = evtc.Gemm(bias_gelu, arch="sm_90a").compile(*operands(4096, 4096, 1024, "meta"), bias)
    assert sources(expanded) == sources(build())


def test_a_hundred_values_of_m_need_few_kernels():
    assert len({source for m in range(3, 8300, 83) for source in sources(build(m=m))}) <= 8


def test_a_new_number_compiles_nothing():
    plan, tensors = evtc.Gemm(lambda accum, rate: accum * (1 - rate), arch="sm_90a"), operands(4096, 4096, 1024, "meta")
    assert sources(plan.compile(*tensors, 0.1)) == sources(plan.compile(*tensors, 0.25))


def test_precise_reaches_the_kernel():
    assert sources(build(precise=True)) != sources(build())


def test_a_bad_config_is_refused_when_the_plan_is_made():
    with pytest.raises(evtc.EvtcError, match="portable"):
        evtc.Gemm(config="fastest")


def test_without_an_arch_it_builds_for_the_tensors_device(device):
    compiled = evtc.Gemm().compile(*operands(264, 200, 136, device))
    assert len(compiled.kernels) == (device == "cuda")
    assert ("interpreter" in str(compiled)) == (device == "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="meta tensors are then built for the GPU")
def test_meta_tensors_and_no_gpu_need_an_arch():
    with pytest.raises(evtc.CompileError, match="arch="):
        build(arch=None)


@pytest.mark.cuda
def test_a_plan_for_another_gpu_is_not_run():
    arch = "sm_120" if torch.cuda.get_device_capability()[0] != 12 else "sm_80"
    with pytest.raises(evtc.OperandError, match=f"this plan is for {arch}"):
        evtc.Gemm(arch=arch)(*operands(8, 8, 8, "cuda"))


def test_nothing_is_written_in_the_working_directory_and_importing_touches_no_gpu(tmp_path):
    script = """
import torch, evtc
assert not torch.cuda.is_initialized()
a = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
assert (evtc.gemm(a, a, lambda accum: accum + 1 / 2**20) == 256).all()
assert evtc.Gemm(arch="sm_90a").compile(a, a).kernels
"""
    home, cwd = tmp_path / "home", tmp_path / "cwd"
    home.mkdir(), cwd.mkdir(mode=0o555)
    path = os.pathsep.join([str(Path(__file__).resolve().parents[2]), *map(os.path.abspath, sys.path)])
    environment = os.environ | {"EVTC_CACHE_DIR": "", "XDG_CACHE_HOME": str(home), "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], cwd=cwd, env=environment, check=True)
    assert not list(cwd.iterdir()) and list((home / "evtc").rglob("*.kernel"))


@pytest.mark.parametrize(("k", "stages"), [(768, 4), (4096, 5)])
def test_the_largest_tile_holds_a_backward_and_gives_it_a_stage_if_k_is_short(k, stages):
    a, b = operands(16384, 3072, k, "meta")
    kernel = evtc.Gemm(gelu_slope, arch="sm_90a").compile(a, b, a.new_empty(16384, 3072)).kernels[0]
    assert "64x192x16" in kernel.source and f"Hopper<true, 2, {stages}," in kernel.source
    assert kernel.spill_bytes == 0 and "Performance Loss" not in kernel.log
