"""Autotuning. Without a GPU, a card with made-up times stands in for one."""

import contextlib
import ctypes
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import evtc
from evtc.compiler import cuda, tuned, tuning
from evtc.compiler.tuning import Candidate, Search, compilers, store, tune
from evtc.errors import CompileError, OperandError
from evtc.operators.attention import kernels as attention_kernels
from evtc.pytorch import serialized
from evtc.runtime import cache, nvrtc
from evtc.runtime.nvrtc import Kernel
from tests.gradients import check_gradients
from tests.support import assert_accurate, check, exact, operands, randn


class FakeCard:
    """A call's time is what it returns."""

    name, arch, device, cache_bytes, capturing, races = "Fake GPU/1", "sm_90a", torch.device("cpu"), 2**14, False, 0
    isolated = contextlib.nullcontext

    def is_capturing(self):
        return self.capturing

    def race(self, calls, rounds):
        assert not self.capturing
        self.races += 1
        return [call() for call in calls]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Results go to a new folder, while kernels stay in the tests' cache."""
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(store, "_unsaved", {})
    return tmp_path / "tuning"


@pytest.fixture
def card(monkeypatch):
    def compile_kernel(name, source, arch):
        return CompileError("no") if source == "broken" else Kernel(name, source, b"", 0, 0)

    def compile_all(sources, arch, progress):
        return {source: (progress(), compile_kernel(*source, arch))[1] for source in sources}

    card = FakeCard()
    monkeypatch.setattr(tuning, "compile_all", compile_all)
    monkeypatch.setattr(cuda, "compile_kernels", lambda sources, arch: [compile_kernel(*s, arch) for s in sources])
    monkeypatch.setattr(tuning.Card, "find", lambda device, arch: card)
    return card


def search(times, key="key"):
    def build(config):
        time = times.get(config.get("n"), "refused")
        if time == "refused":
            raise OperandError("cannot run")
        return Candidate([("kernel", str(time))], lambda kernels: lambda: float(kernels[0].source))

    return Search("test", key, lambda: [{"n": n} for n in times], build)


def test_the_fastest_wins_and_is_stored(card, folder, capsys):
    times = dict(enumerate([10, 12, "refused", 11, 13, 14, "broken", 15, 7, 9]))
    assert tune(search(times), card).config == {"n": 8}
    assert "tuning test 100%" in capsys.readouterr().err
    assert json.loads((folder / "Fake-GPU-1.json").read_text())["format"] == 1
    again = tune(search(times | {1: 1}), card)
    assert again.config == {"n": 8} and "7.0 µs against the default's 10.0" in again.note
    assert card.races == 2 and not capsys.readouterr().err
    assert tune(search(times | {1: 1}, "another key"), card).config == {"n": 1}
    card.name = "Another GPU"
    assert tune(search(times | {3: 1}), card).config == {"n": 3}


def test_a_gain_within_the_noise_keeps_the_default(card):
    assert tune(search({0: 100, 1: 99.8}), card).config == {"n": 0}


def test_a_default_that_fails_is_reported(card):
    with pytest.raises(CompileError):
        tune(search({0: "broken", 1: 1}), card)


def test_a_stored_config_that_cannot_run_is_replaced(card):
    tune(search({0: 2, 1: 1}), card)
    assert tune(search({0: 3, 2: 2}), card).config == {"n": 2}
    assert store.load(card.name, "key").config == {"n": 2}


def test_a_capture_runs_no_search_but_takes_a_stored_result(card):
    card.capturing = True
    assert tune(search({0: 2, 1: 1}), card)[::2] == (None, True)
    card.capturing = False
    tune(search({0: 2, 1: 1}), card)
    card.capturing = True
    assert tune(search({0: 2, 1: 1}), card)[::2] == ({"n": 1}, False)


def test_no_memory_for_a_search_leaves_the_default(card, monkeypatch):
    def race(calls, rounds):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(card, "race", race)
    with pytest.warns(RuntimeWarning, match="no room"):
        assert tune(search({0: 2, 1: 1}), card).config is None
    assert store.load(card.name, "key") is None


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[1]", b'{"format": "1"}', b'{"format": 1, "entries": 3}', None])
def test_a_damaged_file_is_written_anew(card, folder, damage):
    tune(search({0: 2, 1: 1}), card)
    path = folder / "Fake-GPU-1.json"
    path.write_bytes(path.read_bytes().replace(b'"config"', b'"other"') if damage is None else damage)
    assert tune(search({0: 2, 1: 3, 2: 1}), card).config == {"n": 2}
    assert store.load(card.name, "key").config == {"n": 2} and not store._unsaved


def test_a_file_that_version_0_1_0_wrote_is_read_and_kept(card, folder):
    entry = {"config": {"n": 2}, "microseconds": 7.0, "default_microseconds": 10.0, "title": "test"}
    written = {"format": 1, "card": "Fake GPU/1", "entries": {"f20b606cf805fb18d48e3dcee19d2ce5": entry}}
    card.name = written["card"]
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "Fake-GPU-1.json").write_text(json.dumps(written))
    assert tune(search({0: 2, 1: 1, 2: 3}), card).config == {"n": 2} and card.races == 0
    tune(search({0: 2, 1: 1}, "another key"), card)
    assert entry in json.loads(path.read_text())["entries"].values()


def test_a_later_format_is_neither_read_nor_overwritten(card, folder):
    tune(search({0: 2, 1: 1}), card)
    path = folder / "Fake-GPU-1.json"
    path.write_text(later := path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.warns(RuntimeWarning, match="has format 2, and this version of evtc reads 1"):
        assert tune(search({0: 2, 1: 3, 2: 1}), card).config == {"n": 2}
    assert path.read_text() == later


def test_a_folder_that_cannot_be_written_costs_one_search_a_process(card, folder):
    folder.write_text("a file is in the way")
    assert [tune(search({0: 2, 1: 1}), card).config for _ in range(2)] == [{"n": 1}] * 2 and card.races == 2


def test_a_file_that_cannot_be_read_just_now_keeps_its_results(card, monkeypatch):
    def read_bytes(path):
        raise OSError("stale file handle")

    tune(search({0: 2, 1: 1}), card)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_bytes)
        assert tune(search({0: 2, 2: 1}, "another key"), card).config == {"n": 2}
    assert store.load(card.name, "key").config == {"n": 1}


def test_writers_at_once_lose_nothing_and_agree():
    def save(n):
        return store.save("card", str(n % 8), store.Entry({"n": n}, 1.0, 2.0, ""))

    with ThreadPoolExecutor(8) as pool:
        saved = list(pool.map(save, range(24)))
    assert saved == [store.load("card", str(n % 8)) for n in range(24)]


SOURCES = [(f"k{n}", f'extern "C" __global__ void k{n}(int* x) {{ *x = {n}; }}') for n in range(3)]


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(cache, "_memory", {})


@pytest.mark.parametrize("kept", ["on disk", "in memory"])
def test_a_cached_kernel_starts_no_worker(kept, cold, monkeypatch):
    if kept == "in memory":
        monkeypatch.setenv("EVTC_CACHE_DIR", "/dev/null/kernels")
    first = compilers.compile_all(SOURCES, "sm_90a")
    if kept == "on disk":
        cache._memory.clear()
    monkeypatch.setattr(compilers, "_Worker", None)
    again = compilers.compile_all(SOURCES, "sm_90a")
    assert all(again[x].cache_hit and again[x].cubin == first[x].cubin for x in SOURCES)


def test_workers_compile_without_torch(cold, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(compilers, "compile_kernel", None)
    ticks = []
    found = compilers.compile_all([*SOURCES, ("bad", "}")], "sm_90a", lambda: ticks.append(1))
    assert [found[source].cubin[:4] for source in SOURCES] == [b"\x7fELF"] * 3 and len(ticks) == 4
    assert "could not compile bad" in str(found["bad", "}"])


def test_workers_are_told_which_nvrtc_to_load():
    major, minor = ctypes.c_int(), ctypes.c_int()
    (path,) = [path for path in nvrtc.library_paths() if "builtins" not in path]
    ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    assert (major.value, minor.value) == nvrtc.version()


@pytest.mark.parametrize("executable", ["/bin/false", "/bin/echo", "/no/such/python"])
def test_without_workers_this_process_compiles(executable, cold, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    assert [kernel.name for kernel in map(compilers.compile_all(SOURCES, "sm_90a").get, SOURCES)] == ["k0", "k1", "k2"]


def bias_gelu(accum, bias):
    return F.gelu(accum + bias)


def adam(accum, beta, m):
    return beta * m + (1 - beta) * F.dropout(accum, 0.1)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


@pytest.fixture
def launches(card, monkeypatch):
    """Stands in for the driver: a kernel with clusters of one is fastest, and it fills what it writes with 7."""
    runs = []

    class Launcher:
        def __init__(self, program, built):
            self.program, self.time = (
                program,
                min(s.config[0].cluster + s.config[0].tile_m / 999 for s in products(program)),
            )
            assert not any(record.scalars for generated, _ in built for record, _ in generated.launches)

        def run(self, tensors, numbers):
            assert len(tensors) == len(self.program.buffers)
            writes = [w for stage in self.program.stages for segment in stage.segments for w in segment.writes]
            for buffer, tensor in zip(self.program.buffers, tensors, strict=True):
                assert tensor.untyped_storage().nbytes() >= buffer.span * buffer.dtype.itemsize
                if any(getattr(write.to, "buffer", None) is buffer for write in writes):
                    tensor.fill_(7)
            runs.append(tensors)
            return self.time

    def products(program):
        return [stage for stage in program.stages if stage.segments[0].a is not None]

    monkeypatch.setattr(tuned, "Launcher", Launcher)
    monkeypatch.setattr(tuned, "candidates", lambda *facts, real=tuned.candidates: real(*facts)[:6])
    return runs


def test_results_are_shared_by_a_bucket_of_m(card, launches):
    def races(m, n=256, fn=bias_gelu):
        before = card.races
        with torch.no_grad():
            report = evtc.Linear(fn, arch="sm_90a", autotune=True).compile(meta(m, 64), meta(n, 64), meta(n))
        assert report.choices[-1].startswith("autotuned")
        return card.races - before

    assert [races(m) for m in (300, 257, 512, 513)] == [2, 0, 0, 2]
    assert races(300, n=264) == races(300, fn=lambda accum, bias: accum + bias) == 2


def test_other_headers_search_again_and_keep_the_old_results(card, launches, monkeypatch):
    def races(digest):
        monkeypatch.setattr(tuned.toolchain, "headers_digest", lambda: digest)
        before, (a, b) = card.races, operands(256, 256, 64, "meta")
        evtc.Gemm(None, autotune=True, arch="sm_90a").compile(a, b)
        return card.races - before

    assert [races(digest) for digest in ("old", "new", "old", "new")] == [2, 2, 0, 0]


def test_a_result_is_not_borrowed_by_a_size_that_it_would_slow(card, launches, monkeypatch):
    one_wave = {"tile_m": 128, "tile_n": 192, "pingpong": False, "cluster": 2}  # up to 2816 rows
    monkeypatch.setattr(tuned, "candidates", lambda *facts: [one_wave])
    monkeypatch.setattr(card, "race", lambda calls, rounds: [9.0, 1.0])
    plan = evtc.Linear(arch="sm_90a", autotune=True)
    with torch.no_grad():
        reports = [str(plan.compile(meta(m, 4096), meta(1024, 4096))) for m in (2816, 2800, 4096)]
    assert ["hopper 128×192, coop" in report for report in reports] == [True, True, False]
    assert "for gemm 2816×1024×4096" in reports[1] and "for another size" in reports[2]


def test_the_winner_is_built_within_the_users_config(card, launches, monkeypatch):
    monkeypatch.setattr(card, "race", lambda calls, rounds: [9.0] * (len(calls) - 1) + [1.0])
    plan = evtc.Gemm(arch="sm_90a", config={"tile_n": 64}, autotune=True)
    with torch.no_grad():
        report = plan.compile(meta(999, 64), meta(64, 512))
        config = eval(report.choices[-1].partition("config=")[2].partition(", at")[0])
        pinned = evtc.Gemm(arch="sm_90a", config=config).compile(meta(999, 64), meta(64, 512))
        default = evtc.Gemm(arch="sm_90a", config={"tile_n": 64}).compile(meta(999, 64), meta(64, 512))
    assert config["tile_n"] == 64 and report.kernels == pinned.kernels != default.kernels


@pytest.mark.parametrize("kind", ["linear", "mlp", "ragged", "lists"])
def test_every_plan_tunes_its_forward_and_backward(kind, launches):
    options, x, bias = {"arch": "sm_90a", "autotune": True}, meta(200, 64), meta(128)
    if kind == "linear":
        report = evtc.Linear(bias_gelu, recompute=True, **options).compile(x, meta(128, 64), bias)
    elif kind == "mlp":
        report = evtc.MLP(bias_gelu, **options).compile(x, meta(128, 64), meta(64, 128), bias)
    elif kind == "ragged":
        report = evtc.GroupedGemm(**options).compile(x, meta(3, 64, 128), offs=meta(3, dtype=torch.int32))
        ends = launches[0][2].tolist()
        assert ends == sorted(ends) and ends[-1] == 200
    else:
        report = evtc.GroupedGemm(**options).compile([x, meta(40, 64)], [meta(64, 128), meta(64, 8)])
    for choices, kernels in [(report.choices, report.kernels), (report.backward_choices, report.backward_kernels)]:
        notes = [choice for choice in choices if choice.startswith("autotuned")]
        assert len(notes) == sum("hopper" in kernel.name for kernel in kernels) > 0


def checked(accum, table, i, n):
    return accum * table[i] + i[:, None] // n


def test_candidates_check_nothing_and_the_winner_does(launches, monkeypatch):
    monkeypatch.setattr(attention_kernels, "compile_kernel", lambda name, source, arch: Kernel(name, source, b"", 0, 0))

    def divided(scores, n):
        return scores + (evtc.cols(scores) - evtc.rows(scores)) // n

    with tuning.listing() as listed:
        q, inputs = meta(1, 2, 64, 64), (meta(200, 64), meta(128, 64), meta(9, 128), meta(200, dtype=torch.int64), 3)
        reports = (
            evtc.Linear(checked, arch="sm_90a", autotune=True).compile(*inputs),
            evtc.Attention(divided, arch="sm_90a", autotune=True).compile(q, q, q, meta(1, dtype=torch.int32)),
        )
    assert all("Assert<" in report.kernels[0].source for report in reports)
    assert listed and not any("Assert<" in source for _, (_, source) in listed)


def test_a_tuned_call_with_checks_is_right(device):
    (a, b), table = operands(200, 128, 64, device), randn(9, 128, device=device)
    check_gradients(
        checked, a, b, table, torch.randint(9, (200,), device=device), 3, via=evtc.Gemm(checked, autotune=True)
    )


@pytest.mark.parametrize("listed", [False, True])
def test_a_search_changes_no_tensor_and_no_random_state(launches, listed):
    (a, b), m = operands(100, 64, 32, "cpu"), randn(100, 64, device="cpu", dtype=torch.float32)
    before = [x.clone() for x in (a, b, m, torch.get_rng_state())], random.getstate()
    if listed:
        evtc.GroupedGemm(adam, arch="sm_90a", autotune=True).compile([a], [b], 0.9, [m], out=[m])
    else:
        evtc.Gemm(adam, arch="sm_90a", autotune=True).compile(a, b, 0.9, m, out=m)
    assert launches[0][0] is a and len({tensors[1].data_ptr() for tensors in launches}) > 1
    assert all(map(torch.equal, before[0], (a, b, m, torch.get_rng_state()))) and before[1] == random.getstate()


def test_without_a_gpu_the_default_is_built(card, monkeypatch):
    monkeypatch.setattr(tuning.Card, "find", lambda device, arch: None)
    assert "not autotuned" in str(evtc.Gemm(arch="sm_80", autotune=True).compile(meta(64, 64), meta(64, 64)))


def test_an_exported_program_keeps_the_option():
    plan = evtc.Gemm(autotune=True)

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return plan(a, b)

    nodes = torch.export.export(Model(), operands(8, 8, 8, "cpu")).graph.nodes
    (text,) = [arg for node in nodes for arg in node.args if isinstance(arg, str) and '"format"' in arg]
    assert serialized.load(text).settings.options.autotune


def test_a_tuned_call_is_right_and_updates_in_place_once(device):
    def average(accum, beta, m):
        return beta * m + (1 - beta) * accum

    (a, b), m = operands(333, 520, 264, device), randn(333, 520, device=device, dtype=torch.float32)
    states = [torch.get_rng_state, *[torch.cuda.get_rng_state] * (device == "cuda")]
    want, before = exact(average, a, b, 0.5, m), [state() for state in states]
    evtc.Gemm(average, autotune=True)(a, b, 0.5, m, out=m)
    assert_accurate(m, want, floor=1e-5)
    assert all(torch.equal(state(), old) for state, old in zip(states, before, strict=True))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tuned_step_has_the_defaults_gradients(device, compiled, folder):
    shapes = [(300, 128), (256, 128), (128, 256), (256,)]
    leaves = [randn(*shape, device=device, scale=0.2).requires_grad_() for shape in shapes]
    plan = evtc.MLP(bias_gelu, autotune=True)
    call = torch.compile(lambda *xs: plan(*xs), fullgraph=True, backend="aot_eager") if compiled else plan
    got, want = (torch.autograd.grad(f(*leaves).sum(), leaves) for f in (call, evtc.MLP(bias_gelu)))
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
    assert device == "cpu" or "bias_gelu_backward" in next(folder.glob("*.json")).read_text()


@pytest.mark.cuda
def test_a_graph_capture_postpones_the_search(folder):
    (a, b), bias = operands(333, 520, 264, "cuda"), randn(520, device="cuda")
    plan, graph = evtc.Gemm(bias_gelu, autotune=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = plan(a, b, bias)
    assert not folder.exists()
    result = check(bias_gelu, a, b, bias, via=plan)
    graph.replay()
    assert folder.exists()
    torch.testing.assert_close(captured, result)


@pytest.mark.cuda
def test_tuned_groups_are_right():
    a, b = randn(300, 128, device="cuda"), randn(3, 128, 64, device="cuda")
    want = [a[:100].double() @ b[0].double(), a[100:].double() @ b[2].double()]
    plan = evtc.GroupedGemm(autotune=True)
    assert_accurate(plan(a, b, offs=torch.tensor([100, 100, 300], device="cuda")), torch.cat(want))
    assert_accurate(plan([a[:100], a[100:]], [b[0], b[2]]), want)
