"""`evtc doctor`, `evtc cache`, and what every subcommand shares."""

import io
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from evtc.runtime import cache, driver, nvrtc, toolchain
from evtc.tools import cli
from evtc.tools.cli import doctor

SOURCE = 'extern "C" __global__ void fill(float* out) { out[threadIdx.x] = 1.f; }'


@pytest.mark.parametrize("name", ["doctor", "explain", "bench", "export", "cache"])
def test_each_subcommand_has_help(name, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main([name, "--help"])
    assert stopped.value.code == 0 and f"usage: evtc {name}" in capsys.readouterr().out


def test_only_the_subcommand_asked_for_is_imported(command, monkeypatch):
    for path, _ in cli._COMMANDS.values():
        if path != "evtc.tools.cli.cache":
            monkeypatch.setitem(sys.modules, path, None)
    assert "kernels" in command("cache")


def test_a_terminal_that_has_only_ascii_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["explain", "swiglu", "--show", "tree"]) == 0
    assert rb"4096 \xd7 2048 elements" in sys.stdout.buffer.getvalue()


def test_doctor_compiles_and_runs_a_kernel(command):
    lines = {line[6:14].strip(): line for line in command("doctor").splitlines()}
    parts = "NVRTC", "CUTLASS", "CCCL", "headers", "cache", "compile", "run"
    assert all(lines[name].startswith("ok") for name in parts)
    assert lines["GPU"].startswith("ok" if torch.cuda.is_available() else "note")


@pytest.fixture
def no_compile(monkeypatch):
    monkeypatch.setattr(doctor, "_compile", lambda: "left out")


def test_doctor_says_all_that_is_to_be_installed(command, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "_sites", lambda: [tmp_path])
    monkeypatch.setattr(toolchain, "_toolkits", lambda: [tmp_path])
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    printed = command("doctor", status=1)
    assert printed.count("FAIL") == 4 and "No kernel was tried" in printed
    assert all(name in printed for name in ("nvidia-cutlass==", "nvidia-cuda-cccl==", "cuda-runtime", "torch>=2.11"))


@pytest.mark.parametrize("version, advice", [(12080, "driver 580 or later"), (13000, "Install torch for CUDA")])
def test_doctor_finds_an_old_driver_and_a_gpu_that_torch_cannot_use(command, monkeypatch, version, advice):
    fake = SimpleNamespace(
        cuDriverGetVersion=lambda: (0, version), cuInit=lambda flags: (0,), cuDeviceGetCount=lambda: (0, 1)
    )
    monkeypatch.setattr("cuda.bindings.driver", fake, raising=False)
    monkeypatch.setattr(driver, "api", driver.api.__wrapped__)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert advice in command("doctor", status=1)


def test_doctor_fails_on_a_wrong_result(command, monkeypatch, no_compile):
    monkeypatch.setattr(doctor, "Linear", lambda fn: lambda x, weight, bias: fn(x @ weight.T, bias) * 1.02)
    assert "is wrong" in command("doctor", status=1)


def test_doctor_notes_a_cache_that_cannot_be_written(command, monkeypatch, tmp_path, no_compile):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path / "file"))
    assert "cannot be written: Not a directory" in command("doctor")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Two kernels, a tuning result, and a user's own files."""
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    kernel = nvrtc.Kernel("", "", bytes(1000), 24, 0, compile_seconds=1.0)
    monkeypatch.setattr(nvrtc, "compile_source", lambda name, *_: replace(kernel, name=name))
    cache.compile_kernels([("first", SOURCE), ("second", SOURCE)], "sm_80")
    (tmp_path / "tuning").mkdir()
    for name in ("tuning/gpu.json", "notes.txt", f"{cache.FORMAT}/mine.kernel"):
        (tmp_path / name).write_text("kept")
    return tmp_path


def test_cache_sizes_and_lists(command, folder, monkeypatch):
    monkeypatch.setenv("EVTC_CACHE_LIMIT", "1.5 GB")
    assert command("cache") == f"folder   {folder}\nkernels  2, taking 2.1 KiB of 1.5 GiB\ntuning   1 files, 4 B\n"
    assert sorted(line.split()[-2:] for line in command("cache", "list").splitlines()[1:]) == [
        ["24", "first"],
        ["24", "second"],
    ]
    next(folder.glob("*/" + "?" * 64 + ".kernel")).write_text("cut short")
    assert command("cache", "list").count("(damaged)") == 1
    assert command("cache", "list", "tuning") == f"{folder / 'tuning' / 'gpu.json'}\n"


def test_cache_clears_kernels_and_only_by_name_tuning_results(command, folder):
    def left():
        return {path.name for path in folder.rglob("*") if path.is_file()}

    assert "Removed 2 kernels" in command("cache", "clear")
    assert left() == {"gpu.json", "notes.txt", "mine.kernel"}
    command("cache", "clear", "tuning")
    assert left() == {"notes.txt", "mine.kernel"}


def test_cache_says_what_it_could_not_do(command, folder, monkeypatch):
    def unlink(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.unlink", unlink)
    assert "2 of 2 kernels could not be removed" in command("cache", "clear", status=1)
    monkeypatch.setenv("EVTC_CACHE_LIMIT", "plenty")
    assert "such as 500M" in command("cache", status=1)


def test_cache_makes_no_folder(command, tmp_path, monkeypatch):
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path / "none"))
    assert "kernels  0" in command("cache") and "Removed 0" in command("cache", "clear")
    assert not list(tmp_path.iterdir())
