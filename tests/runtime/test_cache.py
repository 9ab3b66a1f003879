"""The toolchain and the kernel cache, on a kernel that compiles in an instant."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from evtc.errors import CompileError
from evtc.runtime import cache, housekeeping, nvrtc, precompiled, toolchain

SOURCE = 'extern "C" __global__ void fill(float* out) { out[threadIdx.x] = 1.f; }'
ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", {})
    return tmp_path / "cache"


@pytest.fixture
def fresh_toolchain():
    cached = toolchain.include_dirs, toolchain.headers_digest, toolchain._version_headers, nvrtc._library, nvrtc.version

    def forget():
        for function in cached:
            function.cache_clear()

    forget()
    yield forget
    forget()


def from_disk(source=SOURCE, arch="sm_90a"):
    cache._memory.clear()
    return cache.compile_kernel("fill", source, arch)


def test_a_kernel_is_compiled_once_and_then_read_back():
    compiled, read = from_disk(), from_disk()
    assert (compiled.cache_hit, read.cache_hit) == (False, True)
    assert compiled.cubin.startswith(b"\x7fELF") and compiled.registers > 0
    assert (read.cubin, read.registers, read.spill_bytes, read.source) == (
        compiled.cubin,
        compiled.registers,
        0,
        SOURCE,
    )
    assert "compiled in" in str(compiled) and "cache hit" in str(read)


def test_memory_is_asked_before_the_disk(folder):
    from_disk()
    shutil.rmtree(folder)
    assert cache.compile_kernel("fill", SOURCE, "sm_90a").cache_hit


def test_spills_are_counted():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) fill(volatile float* p) {
      float x[96];
      _Pragma("unroll") for (int i = 0; i < 96; ++i) x[i] = p[i];
      _Pragma("unroll") for (int i = 0; i < 96; ++i) p[i] = x[95 - i];
    }"""
    kernel = from_disk(source)
    assert kernel.registers <= 32 and kernel.spill_bytes > 0


def test_the_key_covers_source_architecture_options_and_nvrtc(monkeypatch):
    from_disk()
    assert not from_disk(SOURCE.replace("1.f", "2.f")).cache_hit
    assert not from_disk(arch="sm_80").cache_hit
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "-DOTHER"))
    assert not from_disk().cache_hit
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 99))
    assert not from_disk().cache_hit


def test_a_changed_header_gives_a_new_kernel(tmp_path, monkeypatch, fresh_toolchain):
    monkeypatch.setattr(toolchain, "templates_dir", lambda: tmp_path)
    cubins = []
    for value in ("1.f", "2.f"):
        (tmp_path / "value.cuh").write_text(f"#define VALUE {value}\n")
        fresh_toolchain()
        cubins.append(from_disk('#include "value.cuh"\n' + SOURCE.replace("1.f", "VALUE")).cubin)
    assert cubins[0] != cubins[1]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    original = from_disk()
    (entry,) = folder.rglob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    rebuilt = from_disk()
    assert not rebuilt.cache_hit and rebuilt.cubin == original.cubin
    assert from_disk().cache_hit


def test_another_kernels_entry_is_not_taken_for_this_ones(folder):
    original = from_disk()
    (entry,) = folder.rglob("*.kernel")
    from_disk(SOURCE.replace("1.f", "2.f"))
    (other,) = set(folder.rglob("*.kernel")) - {entry}
    other.replace(entry)
    assert from_disk().cubin == original.cubin


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert from_disk().cubin == from_disk().cubin


def test_a_full_disk_costs_only_time_and_leaves_nothing_partial(folder, monkeypatch):
    def write_bytes(path, data):
        path.write_text("the first few bytes")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert from_disk().cubin
    assert {path.suffix for path in (folder / cache.FORMAT).iterdir()} <= {".lock"}


def test_threads_share_one_compile(folder):
    folder.write_text("with no disk to meet on")
    barrier = threading.Barrier(8)

    def compile_together(_):
        barrier.wait()
        return cache.compile_kernel("fill", SOURCE, "sm_90a")

    with ThreadPoolExecutor(8) as pool:
        kernels = list(pool.map(compile_together, range(8)))
    assert sum(not kernel.cache_hit for kernel in kernels) == 1


# The cache needs no torch, so a child skips the package's `__init__`, and seconds of imports.
CHILD = f"""
import os, sys, types
sys.modules["evtc"] = package = types.ModuleType("evtc")
package.__path__ = [{str(ROOT / "evtc")!r}]
from evtc.runtime import cache, nvrtc
def pause(*_): print(flush=True), sys.stdin.read()
def build(): return cache.compile_kernel("fill", {SOURCE!r}, "sm_90a")
"""


@pytest.fixture
def child(tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    started = []

    def start(script):
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen([sys.executable, "-c", CHILD + script], cwd=cwd, env=os.environ | path, **pipes)
        )
        return started[-1]

    yield start
    for each in started:
        each.kill(), each.wait()
    assert not list(cwd.iterdir())


def test_eight_processes_of_eight_threads_share_one_compile(child):
    script = """
import time
from concurrent.futures import ThreadPoolExecutor
real = nvrtc.compile_source
nvrtc.compile_source = lambda *args: time.sleep(0.3) or real(*args)  # so that all of them miss
nvrtc.version(), pause()
for kernel in ThreadPoolExecutor(8).map(lambda _: build(), range(8)):
    print(kernel.cache_hit, kernel.cubin.hex())
"""
    children = [child(script) for _ in range(8)]
    for each in children:
        each.stdout.readline()
    for each in children:
        each.stdin.close()
    hits, cubins = zip(*(line.split() for each in children for line in each.stdout), strict=True)
    assert [each.wait() for each in children] == [0] * 8
    assert (len(hits), hits.count("False"), set(cubins)) == (64, 1, {from_disk().cubin.hex()})


@pytest.mark.parametrize("step", ["nvrtc.compile_source", "os.replace"], ids=["compiling", "writing"])
def test_a_killed_process_costs_only_time(child, folder, step):
    victim = child(f"{step} = pause\nbuild()")
    assert victim.stdout.readline()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(from_disk)
        assert not wait([waiting], timeout=0.2).done
        victim.kill()
        assert not waiting.result(timeout=30).cache_hit
    assert from_disk().cache_hit

    assert bool(list(folder.glob("*/*.partial"))) == (step == "os.replace")
    for path in folder.glob("*/*"):
        os.utime(path, (0, 0))
    housekeeping.trim(folder)
    assert [path.suffix for path in folder.glob("*/*")] == [".kernel"]


@pytest.mark.parametrize("fault", [errno.EROFS, errno.EACCES, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_folder_that_takes_no_write_is_still_read_and_is_warned_of_once(folder, monkeypatch, caplog, fault):
    def refuse(*_, **__):  # permissions alone would not stop root
        raise OSError(fault, os.strerror(fault))

    from_disk()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_LOCK_SECONDS", 10**6)
        for name in ("open", "mkdir", "utime", "replace", "unlink"):
            patch.setattr(os, name, refuse)
        assert from_disk().cache_hit
        assert all(from_disk(SOURCE.replace("1.f", value)).cubin for value in ("2.f", "3.f"))
    assert caplog.text.count(f"{folder} cannot be written") == 1


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("fault", [errno.ENOLCK, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_file_system_without_locks_keeps_nobody_waiting(monkeypatch, fault):
    def flock(*_):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(cache, "_LOCK_SECONDS", 10**6)
    monkeypatch.setattr("fcntl.flock", flock)
    assert not from_disk().cache_hit and from_disk().cache_hit


def test_a_header_that_changes_under_a_running_process_spoils_no_entry(tmp_path, monkeypatch, fresh_toolchain):
    monkeypatch.setattr(toolchain, "templates_dir", lambda: tmp_path)
    header, source = tmp_path / "value.cuh", '#include "value.cuh"\n' + SOURCE.replace("1.f", "VALUE")
    header.write_text("#define VALUE 1.f\n")
    toolchain.headers_digest()
    header.write_text("#define VALUE 2.f\n")
    upgraded = from_disk(source)
    header.write_text("#define VALUE 1.f\n")
    fresh_toolchain()
    monkeypatch.setattr(precompiled, "_LIMIT", 0)  # as in a new process
    assert from_disk(source).cubin != upgraded.cubin


def test_the_least_recently_used_kernels_go_first_and_nothing_else_does(folder, monkeypatch):
    sources = [SOURCE.replace("1.f", f"{value}.f") for value in (1, 2, 3)]
    from_disk(sources[0]), from_disk(sources[1])
    (folder / "tuning").mkdir()
    own = [folder / "tuning" / f"{'0' * 64}.kernel", folder / cache.FORMAT / "notes.txt"]
    for path in own:
        path.write_bytes(bytes(2**20))
    for age, path in enumerate([*own, *(entry.path for entry in housekeeping.entries(folder))]):
        os.utime(path, (age, age))
    monkeypatch.setenv("EVTC_CACHE_LIMIT", str(housekeeping.entries(folder)[0].size * 5 // 2))
    assert [from_disk(sources[i]).cache_hit for i in (0, 2, 0, 2, 1)] == [True, False, True, True, False]
    assert len(housekeeping.entries(folder)) == 2 and all(path.exists() for path in own)


@pytest.mark.parametrize("text, size", [("", 2**30), ("0", 0), ("500M", 500 * 2**20), (" 1.5 GiB", 3 * 2**29)])
def test_the_limit_is_a_size(monkeypatch, text, size):
    monkeypatch.setenv("EVTC_CACHE_LIMIT", text)
    assert housekeeping.limit() == size


def test_a_limit_that_is_no_size_is_warned_of_and_removes_nothing(monkeypatch, caplog):
    monkeypatch.setenv("EVTC_CACHE_LIMIT", "-1")
    assert not from_disk().cache_hit and from_disk().cache_hit
    assert "EVTC_CACHE_LIMIT cannot be '-1'" in caplog.text


@pytest.fixture
def no_precompiled_headers(monkeypatch):
    monkeypatch.setattr(precompiled, "_seen", set())
    monkeypatch.setattr(precompiled, "_headers", {})


def test_a_precompiled_header_changes_no_kernel_and_leaves_no_file(tmp_path, monkeypatch, no_precompiled_headers):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    sources = [f"#include <cuda_bf16.h>\n#define VALUE {value}\n{SOURCE.replace('1.f', 'VALUE')}" for value in (1, 2)]
    plain, making, using, other = (nvrtc.compile_source("fill", sources[i], "sm_90a").cubin for i in (0, 0, 0, 1))
    assert plain == making == using != other
    assert [type(descriptor) for descriptor in precompiled._headers.values()] == [int]
    assert not list(tmp_path.iterdir())


def test_no_temporary_folder_costs_only_time(tmp_path, monkeypatch, no_precompiled_headers):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert (
        len({nvrtc.compile_source("fill", f"#include <cuda_bf16.h>\n{SOURCE}", "sm_80").cubin for _ in range(3)}) == 1
    )


def test_several_kernels_come_back_in_order():
    sources = [(name, SOURCE.replace("fill", name)) for name in ("one", "two", "three")]
    assert [(kernel.name, kernel.source) for kernel in cache.compile_kernels(sources, "sm_80")] == sources


def test_the_default_folder_is_never_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EVTC_CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_dir() == tmp_path / "xdg" / "evtc"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.cache_dir() == tmp_path / ".cache" / "evtc"
    monkeypatch.setenv("HOME", "relative")
    assert cache.cache_dir() is None
    assert from_disk().cubin


def test_a_compile_error_quotes_the_log():
    with pytest.raises(CompileError, match=r'(?s)could not compile fill for sm_90a.*"oops" is undefined'):
        from_disk(SOURCE.replace("1.f", "oops"))
    with pytest.raises(CompileError, match="kernel named fill"):
        from_disk(SOURCE.replace("fill", "other"))


def test_missing_nvrtc_says_what_to_install(monkeypatch, fresh_toolchain):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(CompileError, match=r"(?s)NVRTC could not be loaded.*pip install"):
        from_disk()
