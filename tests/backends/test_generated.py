"""What goes into a kernel's source and name, and when a function gets a new kernel."""

import functools
import logging
import re
from collections import Counter

import pytest
import torch

import evtc
from evtc.backends.cuda import cpp
from evtc.frontend.composer import function_name
from evtc.runtime import cache, nvrtc, recompiles
from tests.support import check, operands, randn

HOSTILE = ['"; #error x //', "*/ ??/\n#error x\\", "../../x y", "größe", "重み", "1e5", "__CUDA_ARCH__", "\0\ud800", ""]


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    """Everything but NVRTC itself, in a cache of its own."""
    monkeypatch.setenv("EVTC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_memory", {})
    monkeypatch.setattr(recompiles, "_counts", Counter())
    monkeypatch.setattr(nvrtc, "compile_source", lambda name, source, _: nvrtc.Kernel(name, source, b"", 1, 0, "", 1.0))


def kernels(fn, *args, m=512, dtype=torch.bfloat16, **options):
    return evtc.Gemm(fn, arch="sm_90a", **options).compile(*operands(m, 512, 256, "meta", dtype), *args).kernels


@pytest.mark.parametrize("text", [*HOSTILE, "x" * 10_000, "_", "a__b"], ids=lambda text: ascii(text[:12]))
def test_any_text_gives_an_identifier_that_is_not_reserved(text):
    assert re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,40}", cpp.Identifiers().fresh(text))


def test_names_and_paths_stay_text(device, tmp_path):
    path = tmp_path / 'a "b" *\\\n#error x.py'
    path.write_text(
        "def template(parts, tile, i, v1, **int):\n"
        "    größe, 重み, __CUDA_ARCH__ = parts + tile, parts * i, parts - v1\n"
        "    float = auto = v2 = params = größe * 重み + __CUDA_ARCH__  # */ \\\n"
        "    return {key: float + value for key, value in int.items()}\n",
        encoding="utf-8",
    )
    exec(compile(path.read_bytes(), path, "exec"), scope := {})
    fn = scope["template"]
    fn.__name__ = HOSTILE[1]
    args = *operands(72, 40, 24, device), randn(40, device=device), 0.5, randn(72, 1, device=device)
    keywords = {text: number if number % 2 else randn(40, device=device) for number, text in enumerate(HOSTILE)}
    check(fn, *args, **keywords)
    (kernel,) = evtc.Gemm(fn, arch=None if device == "cuda" else "sm_90a").compile(*args, **keywords).kernels
    assert kernel.cubin and kernel.source.isascii() and kernel.source.count("#") == 1
    assert tmp_path.name not in kernel.source


def helper(x):
    return x.sin()


ROUNDS, FACTOR = 1, 2.0


def with_globals(accum):
    for _ in range(ROUNDS):
        accum = helper(accum)
    return accum * FACTOR


CHANGES = [("helper", torch.cos), ("ROUNDS", 2), ("FACTOR", 3.0)]


def test_a_changed_helper_or_static_global_gives_a_new_kernel_and_a_number_does_not(no_compiler, monkeypatch):
    made = [*kernels(with_globals)]
    for name, value in CHANGES:
        monkeypatch.setitem(globals(), name, value)
        made += kernels(with_globals)
    assert [kernel.cache_hit for kernel in made] == [False, False, False, True]
    assert [kernel.source.count("cosine(") for kernel in made] == [0, 1, 2, 2]


def test_a_changed_helper_or_global_changes_the_result(device, monkeypatch):
    a, b = operands(72, 40, 24, device)
    for name, value in [("FACTOR", FACTOR), *CHANGES]:
        monkeypatch.setitem(globals(), name, value)
        check(with_globals, a, b)


def test_each_kernel_has_its_own_name_which_says_its_function_and_kind(no_compiler):
    made = [
        *kernels(evtc.epilogues.swiglu),
        *kernels(evtc.epilogues.swiglu, dtype=torch.float16),
        *kernels(evtc.epilogues.swiglu, config="portable"),
        *kernels(lambda accum: accum + 1),
        *kernels(lambda accum: (accum + 2).softmax(-1)),
    ]
    stems = [re.fullmatch(r"evtc_(\w+)_[0-9a-f]{8}", kernel.name)[1] for kernel in made]
    assert stems == [*["swiglu_hopper"] * 2, "swiglu_portable", *["lambda_hopper"] * 2, "lambda_stream"]
    assert len({kernel.name for kernel in made}) == len(made)


def test_a_source_string_has_its_functions_name_in_a_call_as_in_a_plan():
    source = "def halved(accum): return accum / 2"
    forms = source, evtc.epilogue(source), functools.partial(evtc.trace(source, {"accum": torch.empty(2, 2)}))
    assert set(map(function_name, forms)) == {"halved"}


@pytest.mark.cuda
def test_a_profiler_shows_those_names():
    a, b = operands(264, 400, 136, "cuda")
    plan = evtc.Gemm(evtc.epilogues.swiglu)
    compiled = plan.compile(a.requires_grad_(), b)
    # What torch.profiler wraps, without its import of all of Inductor.
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False) as profile:
        y = plan(a, b)
        y.backward(torch.ones_like(y))
        torch.cuda.synchronize()
    seen = {event.name for event in profile.function_events if event.name.startswith("evtc_")}
    assert seen == {kernel.name for kernel in (*compiled.kernels, *compiled.backward_kernels)}
    assert any("swiglu_backward" in name for name in seen)


def test_a_line_that_keeps_recompiling_is_named_once(no_compiler, caplog):
    with caplog.at_level(logging.INFO, "evtc"):
        for step in range(recompiles.OFTEN + 2):
            kernels(f"def decay(accum): return accum * {step + 2}")
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert re.match(r".*test_generated.py:\d+ keeps recompiling.* evtc_decay_hopper", warning.message)
    assert caplog.text.count("compiled in") == recompiles.OFTEN + 2


def test_new_sizes_and_numbers_are_not_warned_of(no_compiler, caplog):
    for m in range(3, 8300, 250):
        kernels(lambda accum, rate: accum * rate, 1 / m, m=m)
    assert not caplog.records
