"""Exports as a user meets them: made by the command with no GPU, installed or deployed, and run by a new process."""

import contextlib
import copy
import gzip
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import evtc
from evtc.api.report import Request
from evtc.runtime import cache, nvrtc, toolchain
from evtc.tools.cli import main
from evtc.tools.export.command import parse_sizes
from tests.gradients import check_gradients, gradients_of, leaves_like
from tests.support import assert_accurate, check, operands

SOURCE = "def gated(accum, bias):\n    return (accum + bias).sigmoid() * accum\n"
SHAPE = ["--shape", "200x136x72"]
NO_COMPILER = "import sys; sys.modules.update(dict.fromkeys(['evtc', 'cuda.bindings.nvrtc', 'cutlass_library']))\n"


def python(*words, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def export(folder, *options):
    (folder / "model.py").write_text(SOURCE)
    output = folder / "an export's $(folder)"
    assert main(["export", f"{folder / 'model.py'}:gated", "-o", str(output), *SHAPE, *options]) == 0
    return output


def install(folder, site, **variables):
    options = "--no-index --no-deps --no-build-isolation --no-cache-dir --no-compile --disable-pip-version-check"
    python("-m", "pip", "install", "-q", *options.split(), "--target", site, folder, **variables)


def test_pip_installs_a_package_that_needs_no_evtc(tmp_path, capsys):
    folder = export(tmp_path, "--arch", "sm_90a", "--rows", "201-203/2")
    assert "evtc_gated.gated(x, weight, bias)" in capsys.readouterr().out
    install(folder, tmp_path / "site")
    cubins = list((tmp_path / "site/evtc_gated/kernels/sm_90a").iterdir())
    assert cubins and all(x.read_bytes().startswith(b"\x7fELF") for x in cubins)
    script = "import evtc_gated; print([call.layouts[0].shape[0] for call in evtc_gated._op.calls])"
    assert python("-c", NO_COMPILER + script, PYTHONPATH=tmp_path / "site") == "[200, 201, 203]\n"


RUN = """
import os, torch, evtc_gated
inputs, g = torch.load(sys.argv[1])
y = evtc_gated.gated(*inputs)
torch.save(([y], [*torch.autograd.grad(y, inputs[:3], g)]), sys.argv[2])
os._exit(0)  # PyTorch can abort if Python ends while autograd's thread is still freeing a Python function's node
"""


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("groups", "from_source"), [(0, False), (3, False), (0, True)])
def test_an_installed_package_runs_without_evtc(tmp_path, groups, from_source):
    if from_source and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = export(tmp_path, "--grad", *["--groups", str(groups), "--per-group", "bias"] * bool(groups))
    if from_source:
        shutil.rmtree(folder / "evtc_gated/kernels")
    install(folder, tmp_path / "site", CUTLASS_INCLUDE=toolchain.cutlass_dir())

    def call(x, weight, bias):
        accum = x @ weight.mT if not groups else (x[:, None] @ weight[owner])[:, 0]
        return (accum + (bias[owner] if groups else bias)).sigmoid() * accum

    batch, offs = (groups,) * bool(groups), torch.tensor([7, 7, 200], dtype=torch.int32, device="cuda")
    owner = torch.bucketize(torch.arange(200, device="cuda"), offs, right=True)
    x, weight, bias = (
        torch.randn(shape, device="cuda").bfloat16() for shape in [(200, 72), (*batch, 136, 72), (*batch, 136)]
    )
    inputs, weights = (x, weight.mT / 8 if groups else weight / 8, bias), []
    baseline = gradients_of(call, leaves_like(inputs), weights)
    want = gradients_of(call, leaves_like(inputs, torch.float64), weights)
    torch.save(([*leaves_like(inputs), *[offs] * bool(groups)], weights[0]), tmp_path / "in.pt")
    python("-c", NO_COMPILER + RUN, tmp_path / "in.pt", tmp_path / "out.pt", PYTHONPATH=tmp_path / "site")
    assert_accurate(torch.load(tmp_path / "out.pt"), want, baseline)


def deploy(folder, monkeypatch):
    """From here on the cache is `folder` alone, and a compile or a write fails the test."""

    def forbidden(*args):
        pytest.fail(f"the deployment compiled or wrote {args[0]}")

    monkeypatch.setenv("EVTC_CACHE_DIR", str(folder))
    monkeypatch.setattr(cache, "_memory", {})
    monkeypatch.setattr(cache, "_write", forbidden)
    monkeypatch.setattr(nvrtc, "compile_source", forbidden)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_cache_from_a_process_with_no_gpu_serves_training_and_inference(tmp_path, monkeypatch):
    from evtc.compiler.cuda import describe_device

    (tmp_path / "model.py").write_text(SOURCE)
    arch, count = describe_device(torch.device("cuda", 0))
    options = [*SHAPE, "--grad", "--call", "gemm", "--kind", "cache", "--arch", arch, "--multiprocessors", count]
    python(
        "-m",
        "evtc",
        "export",
        f"{tmp_path}/model.py:gated",
        "-o",
        tmp_path / "cache",
        *options,
        CUDA_VISIBLE_DEVICES="",
    )
    deploy(tmp_path / "cache", monkeypatch)

    def gated(accum, bias):
        return (accum + bias).sigmoid() * accum

    inputs = *operands(200, 136, 72, "cuda", layout="rr"), torch.randn(136, device="cuda").bfloat16()
    check_gradients(gated, *inputs, via=evtc.Gemm(SOURCE))
    check(gated, *inputs, via=evtc.Gemm(SOURCE))


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    """Takes no time, and has the first kernel that it sees spill, so that a plan tries another."""
    compiled = []

    def compile_source(name, source, arch):
        compiled.append(name)
        return cache.Kernel(name, source, name.encode(), 100, 640 * (len(compiled) == 1), compile_seconds=0.0)

    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path / "own"))
    monkeypatch.setattr(cache, "_memory", {})
    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    return compiled


def meta(*shape, grad=False):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=grad)


def test_a_cache_has_every_kernel_that_its_calls_look_up(tmp_path, monkeypatch, fake_compiler):
    def calls():
        x, w = meta(4096, 512, grad=True), meta(512, 512, grad=True)
        offs = torch.empty(4, dtype=torch.int32, device="meta")
        yield evtc.Gemm(torch.relu, arch="sm_90a").compile(meta(4096, 512), meta(512, 4096), out=meta(4096, 4096))
        yield evtc.MLP(torch.tanh, arch="sm_90a").compile(x, w, w)
        yield evtc.GroupedGemm(torch.sin, arch="sm_80").compile(x, meta(4, 512, 512, grad=True), offs=offs)
        yield evtc.GroupedGemm(torch.cos, arch="sm_90a").compile([x, x], [w, w])
        yield evtc.Attention(torch.tanh, arch="sm_90a").compile(*[meta(1, 2, 256, 64, grad=True)] * 3)

    first, second, *others = calls()
    assert fake_compiler[0] not in [kernel.name for kernel in first.kernels]
    first.export(tmp_path / "warm", "cache", also=[second])
    others[0].export(tmp_path / "warm", "cache", also=others[1:])
    assert len(json.loads((tmp_path / "warm/evtc-export.json").read_text())["files"]) == len(set(fake_compiler))
    deploy(shutil.move(tmp_path / "warm", tmp_path / "moved"), monkeypatch)
    for before, after in zip([first, second, *others], calls(), strict=True):
        assert [x.cubin for x in (*after.kernels, *after.backward_kernels)] == [
            x.cubin for x in (*before.kernels, *before.backward_kernels)
        ]


def test_a_cache_is_planned_for_the_multiprocessors_that_it_is_told_of(tmp_path, monkeypatch, fake_compiler):
    from evtc.compiler.options import MULTIPROCESSORS

    def compiled():
        return evtc.Gemm(torch.relu, arch="sm_90a").compile(meta(1024, 8192), meta(8192, 640))

    usual = compiled()
    usual.export(tmp_path / "warm", "cache", multiprocessors=16)
    assert compiled().choices == usual.choices
    deploy(tmp_path / "warm", monkeypatch)
    monkeypatch.setitem(MULTIPROCESSORS, "sm_90a", 16)
    assert compiled().choices != usual.choices


def test_an_export_and_another_threads_builds_do_not_see_each_other(tmp_path, monkeypatch, fake_compiler):
    def compiled(fn):
        return evtc.Gemm(fn, arch="sm_90a").compile(meta(1024, 8192), meta(8192, 640))

    def interrupted(request):
        monkeypatch.setattr(Request, "planned", planned)
        with ThreadPoolExecutor(1) as pool:
            meanwhile.append(pool.submit(compiled, torch.sin).result())
        return planned(request)

    exported, meanwhile, planned = compiled(torch.relu), [], Request.planned
    monkeypatch.setattr(Request, "planned", interrupted)
    exported.export(tmp_path / "warm", "cache", multiprocessors=16)
    assert meanwhile[0].choices == compiled(torch.sin).choices
    assert {cache.stored_kernel(path).name.split("_")[1] for path in tmp_path.glob("warm/*/*.kernel")} == {"relu"}


def test_a_folder_is_written_only_if_it_is_empty_or_a_like_export(tmp_path, fake_compiler):
    compiled, folder = evtc.Gemm(arch="sm_90a").compile(meta(8, 8), meta(8, 8)), tmp_path / "out"
    compiled.export(folder, name="first")
    (folder / "notes.txt").write_text("mine")
    compiled.export(folder, name="second")
    assert (folder / "notes.txt").exists() and (folder / "second/__init__.py").exists()
    assert not (folder / "first").exists()
    with pytest.raises(evtc.OperandError, match="of the kind 'extension'"):
        compiled.export(folder, "cache")
    manifest = folder / "evtc-export.json"
    facts = json.loads(manifest.read_text())
    for change, reason in [
        ({"format": 2}, "format 2"),
        ({"files": ["../own"]}, "outside it"),
        ({"files": 1}, "damaged"),
    ]:
        manifest.write_text(json.dumps(facts | change))
        with pytest.raises(evtc.OperandError, match=reason):
            compiled.export(folder)
    manifest.unlink()
    with pytest.raises(evtc.OperandError, match="other than an export"):
        compiled.export(folder)


@pytest.mark.parametrize("kind", ["extension", "evt", "cache"])
def test_a_folder_of_the_first_release_is_replaced_or_added_to(tmp_path, fake_compiler, kind):
    folder, manifest = tmp_path / "out", json.loads(Path(__file__).with_name("released.json").read_text())[kind]
    for name, text in {**dict.fromkeys(manifest["files"], "old"), "evtc-export.json": json.dumps(manifest)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with pytest.warns(UserWarning, match="earlier kernels stay") if kind == "cache" else contextlib.nullcontext():
        evtc.Gemm(torch.relu, arch="sm_90a").compile(meta(8, 8), meta(8, 8)).export(folder, kind)
    files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    listed = json.loads(files.pop("evtc-export.json"))["files"]
    old = sorted(name for name, data in files.items() if data == b"old")
    assert sorted(files) == listed and len(listed) > len(old) and old == manifest["files"] * (kind == "cache")


def test_an_export_is_of_the_call_as_it_was_compiled(tmp_path, fake_compiler):
    plan, a = evtc.Gemm(lambda accum: accum.sin(), arch="sm_90a"), meta(8, 8, grad=True)
    compiled = plan.compile(a, a)
    with torch.inference_mode():
        folder = compiled.export(tmp_path / "out")
    assert list(folder.glob("csrc/*/*backward*"))
    with torch.autocast("cpu"), pytest.raises(evtc.OperandError, match="has changed since"):
        compiled.export(folder)
    for other in (pickle.loads(pickle.dumps(compiled)), copy.deepcopy(compiled)):
        assert repr(other) == repr(compiled)
        with pytest.raises(evtc.OperandError, match="only a report"):
            other.export(folder)
    with pytest.raises(evtc.OperandError, match="autotuned"):
        evtc.Gemm(arch="sm_80", autotune=True).compile(a, a).export(tmp_path / "cache", "cache")


def test_the_commands_options(tmp_path, capsys, fake_compiler):
    assert parse_sizes("1-3, 8,16-48/16") == [1, 2, 3, 8, 16, 32, 48]
    export(tmp_path, "--arch", "sm_90a", "--groups", "4", "--per-group", "bias", "--grad", "--name", "experts")
    assert "experts.gated(a, b, bias, offs)" in capsys.readouterr().out
    for options, reason in [
        (["--rows", "5-1"], "cannot hold '5-1'"),
        (["--rows", "1-999999999"], "at most 16384"),
        (["--rows", "8", "--kind", "evt"], "every size"),
        (["--per-group", "bias"], "goes with --groups"),
        (["--groups", "2", "--per-group", "gain"], "names no tensor"),
        (["--groups", "0"], "positive count"),
    ]:
        assert main(["export", f"{tmp_path / 'model.py'}:gated", "-o", str(tmp_path / "new"), *options]) == 1
        assert reason in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("options", [["--grad"], ["--groups", "2"], ["--kind", "evt"], ["--kind", "cache"]], ids=str)
def test_the_command_takes_a_function_that_reads_its_files_tensor(options, tmp_path, fake_compiler):
    (tmp_path / "model.py").write_text("import torch\nTABLE = torch.ones(136)\ndef f(accum): return accum * TABLE")
    assert main(["export", str(tmp_path / "model.py"), "-o", str(tmp_path / "out"), *SHAPE, *options]) == 0
    manifest = (tmp_path / "out/evtc-export.json").read_text()
    assert (".kernel" if "cache" in options else "TABLE") in manifest


def test_the_manuals_commands_run(tmp_path, monkeypatch, fake_compiler):
    page = (Path(__file__).parents[3] / "docs" / "export.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(SOURCE.replace("gated", "bias_gelu"))
    for line in re.findall("^evtc (export .*)", page, re.MULTILINE):
        assert main(shlex.split(line.replace("1-64,128-16384/128", "64"))) == 0
    assert len(list(tmp_path.glob("my_*/evtc-export.json"))) == 4
    header = Path("my_header/fused.cuh").read_text()
    assert all(name in header for name in re.findall(r"(?:E::|tensors\.)(\w+)", page))


@pytest.mark.parametrize("kind", ["cache", "extension"])
def test_a_backwards_own_gemms_are_chosen_for_the_target_too(tmp_path, fake_compiler, kind):
    """The gradient of `a` has 132 pairs of tiles: two full waves on the usual card, and a poor fit for one of 114."""
    fake_compiler.append("so that none spills")
    compiled = evtc.Gemm(arch="sm_90a").compile(meta(256 * 66, 256, grad=True), meta(256, 4096))
    assert compiled.backward_kernels
    for count, kernels in [(114, 1), (132, 2)]:
        folder = compiled.export(tmp_path / str(count), kind, multiprocessors=count)
        if kind == "extension":
            body = json.loads(gzip.decompress((folder / "evtc_gemm/calls.jsonl.gz").read_bytes()).splitlines()[1])
            assert sum("launches" in step for step in body["schedules"]["backward"]["steps"]) == kernels - 1
        else:
            assert len(list(folder.glob("*/*.kernel"))) == kernels
