"""What evtc requires and finds beside each build of torch, and what it says of a driver or a GPU that will not do."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

import evtc
from evtc.compiler import cuda
from evtc.runtime import driver, nvrtc, toolchain
from evtc.tools import cli

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SOURCE = 'extern "C" __global__ void fill(float* out) { out[threadIdx.x] = 1.f; }'
# What builds of torch bring, with the oldest cuda-bindings that each admits.
CUDA_13_0 = {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-cuda-runtime": "13.0.96"}
CUDA_13_2 = {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.2.86", "nvidia-cuda-runtime": "13.2.86"}
BUILDS = {
    "2.11.0": CUDA_13_0,
    "2.11.0+cu128": {"cuda-bindings": "12.9.4"},
    "2.13.0+cpu": {},
    "2.14.1+cu126": {"cuda-bindings": "12.9.4"},
    "2.16.0": CUDA_13_2,
}


@pytest.mark.parametrize("build", BUILDS)
def test_no_requirement_replaces_what_torch_brought(build):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    installed = {"torch": build, **BUILDS[build]}
    for requirement in map(Requirement, project["dependencies"]):
        # Only packages that pin no others: cuda-toolkit does, and so do cuda-python and nvidia-cutlass through it.
        assert requirement.name in {"torch", "filelock", "numpy", "tqdm", *CUDA_13_0}
        assert all(each.operator == ">=" for each in requirement.specifier)
        assert requirement.name not in installed or installed[requirement.name] in requirement.specifier


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """Makes the headers that tell a version, in a machine that has no others."""
    monkeypatch.setattr(toolchain, "_COPIES", tmp_path / "copies")
    monkeypatch.setattr(toolchain, "include_dirs", toolchain.include_dirs.__wrapped__)
    monkeypatch.setattr(toolchain, "_sites", lambda: [tmp_path / "copies", tmp_path / "site"])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    toolkits = toolchain._toolkits
    monkeypatch.setattr(toolchain, "_toolkits", lambda: [x for x in toolkits() if x.is_relative_to(tmp_path)])

    def make(folder, cutlass=None, cccl=None, runtime=None):
        for version, header, text in [
            (cutlass, "cutlass/version.h", "CUTLASS_MAJOR 4\n#define CUTLASS_MINOR"),
            (cccl, "cccl/cuda/std/__cccl/version.h", "CCCL_VERSION"),
            (runtime, "cuda_runtime_api.h", "CUDART_VERSION "),
        ]:
            if version:
                (tmp_path / folder / header).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / folder / header).write_text(f"#define {text} {version}\n")
        return tmp_path / folder

    return make


def test_each_nvrtc_gets_its_own_runtime_and_the_cccl_that_cutlass_can_use(headers):
    cutlass = headers("copies/cutlass_library/source/include", cutlass=2)
    copies = headers("copies/nvidia/cu13/include", cccl=3000001)
    headers("site/cutlass_library/source/include", cutlass=3)
    new = headers("site/nvidia/cu13/include", cccl=3002001, runtime=13020)
    old = headers("site/nvidia/cuda_runtime/include", runtime=12080)
    assert toolchain.include_dirs(13)[1:] == (cutlass, copies / "cccl", copies, new)
    assert toolchain.include_dirs(12)[1:] == (cutlass, copies / "cccl", old)


def test_a_toolkit_is_found_through_cuda_home(headers):
    headers("site/nvidia/cu13/include", cccl=3003005)
    system = headers("system/include", cccl=3000001, runtime=13000)
    assert (toolchain.cccl_dir(), toolchain.runtime_dir(13)) == (system / "cccl", system)


def test_headers_of_the_wrong_version_are_refused_with_what_to_install(headers):
    headers("site/cutlass_library/source/include", cutlass=3)
    headers("system/include", cccl=3002001, runtime=13020)
    with pytest.raises(evtc.CompileError, match=r"pip install --no-deps .nvidia-cutlass==4\.2"):
        toolchain.cutlass_dir()
    with pytest.raises(evtc.CompileError, match=r"pip install .nvidia-cuda-cccl==13\.0"):
        toolchain.cccl_dir()
    with pytest.raises(evtc.CompileError, match=r"(?s)pip install nvidia-cuda-runtime-cu12.*CUDA_HOME"):
        toolchain.runtime_dir(12)


@pytest.mark.parametrize(
    "compiler, supported, advice",
    [
        ((12, 8), 12020, None),
        ((13, 2), 13000, None),
        ((13, 0), 12080, r"(?s)supports CUDA 12\.8.*driver 580 or later\. Or install a build of torch for CUDA 12"),
        ((12, 6), 11080, r"driver 525 or later\.$"),
    ],
)
def test_the_driver_must_be_of_nvrtcs_major_version(monkeypatch, compiler, supported, advice):
    fake = SimpleNamespace(cuDriverGetVersion=lambda: (0, supported))
    monkeypatch.setattr("cuda.bindings.driver", fake, raising=False)
    monkeypatch.setattr(nvrtc, "version", lambda: compiler)
    if advice is None:
        assert driver.api.__wrapped__() is fake
    else:
        with pytest.raises(evtc.CompileError, match=advice):
            driver.api.__wrapped__()


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(major, minor):
        properties = SimpleNamespace(name="GPU", major=major, minor=minor, multi_processor_count=100)
        monkeypatch.setattr(cuda, "describe_device", cuda.describe_device.__wrapped__)
        for name, value in {"is_available": True, "current_device": 0, "device_count": 1}.items():
            monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(cuda.driver, "memory_rate", lambda device: 4.8e12)

    return pretend


def compile_product(**options):
    a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    return evtc.Gemm(torch.relu, **options).compile(a, a)


def test_a_gpu_that_nvrtc_does_not_know_gets_its_familys_code(monkeypatch):
    monkeypatch.setattr(nvrtc._library(), "nvrtcGetSupportedArchs", lambda: (0, [80, 90]))
    assert "'sm_80'" in nvrtc.compile_source("fill", SOURCE, "sm_89").log
    assert "'sm_90a'" in nvrtc.compile_source("fill", SOURCE, "sm_90a").log


@pytest.mark.skipif(nvrtc.version() < (12, 8), reason="NVRTC knows no Blackwell GPU")
def test_a_later_gpu_of_a_known_family_compiles(pretend_gpu):
    (named,) = compile_product(arch="sm_107").kernels
    pretend_gpu(10, 7)
    (found,) = compile_product().kernels
    assert named.cubin.startswith(b"\x7fELF") and found.cubin == named.cubin


def test_a_gpu_of_an_unknown_family_is_refused(pretend_gpu):
    with pytest.raises(evtc.OperandError, match=r"(?s)Ampere to Blackwell.*leave it out"):
        evtc.Gemm(arch="sm_990")
    pretend_gpu(99, 0)
    with pytest.raises(evtc.CompileError, match=r"(?s)cannot compile for sm_990.*Install a build of torch"):
        compile_product()


def test_rocm_is_refused(pretend_gpu, monkeypatch, capsys):
    pretend_gpu(9, 4)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(evtc.OperandError, match="built for ROCm"):
        compile_product()
    assert cli.main(["doctor"]) == 1 and "only on NVIDIA's GPUs" in capsys.readouterr().out
