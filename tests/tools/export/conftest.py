import functools
import importlib
import itertools
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from evtc.backends import sweep_interpreter
from evtc.compiler.target import Target
from evtc.ir.numbers import evaluator
from evtc.operators.attention import kernels
from evtc.tools.export.schedules import Writer

_names = (f"exported_{number}" for number in itertools.count())


@pytest.fixture
def extension(device, tmp_path, monkeypatch):
    """Exports compiled calls and imports the package.

    On the CPU the interpreter takes the place of each step's launches, so that everything around them still runs.
    """
    twins, steps, build, build_sweep, write = {}, {}, Target.build, kernels.build, Writer._launch

    def building(target, *args, **kwargs):
        program = build(target, *args, **kwargs)
        if program.kernels:
            twins[program] = build(replace(target, machine=None), *args, **kwargs)
        return program

    def sweeping(sweep, *args):
        program = build_sweep(sweep, *args)
        twins[program] = SimpleNamespace(run=functools.partial(sweep_interpreter.run, sweep))
        return program

    def noting(writer, step):
        data = write(writer, step)
        steps[json.dumps(data["launches"])] = step, writer.numbers
        return data

    def interpret(launcher, device, tensors, numbers):
        step, places = steps[json.dumps(launcher._launches)]
        assert all(x.data_ptr() % 16 == 0 for x in tensors if x.dim())
        named = {name: numbers[place] for name, place in places.items()}
        if step.numbers is not None:
            named = dict(zip(step.numbers, evaluator([*step.numbers.values()])(named), strict=True))
        pairs = zip(tensors, step.args, strict=False)
        views = [x.as_strided(v.buffer.shape, v.buffer.strides, x.storage_offset() + v.offset) for x, v in pairs]
        twins[step.program].run(views, named)

    def load(first, *others, **options):
        name = next(_names)
        monkeypatch.syspath_prepend(first.export(tmp_path / name, name=name, also=others, **options))
        package = importlib.import_module(name)
        if device == "cpu":
            driver = sys.modules[f"{name}._runtime.driver"]
            monkeypatch.setattr(driver, "describe", lambda device: ("sm_90a", 132))
            monkeypatch.setattr(driver.CubinLauncher, "run", interpret)
        return package

    if device == "cpu":
        # A GPU's schedule pads rows, and oneDNN's bfloat16 product reads that padding on a CPU with AMX.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        monkeypatch.setattr(Target, "build", building)
        monkeypatch.setattr(kernels, "build", sweeping)
        monkeypatch.setattr(Writer, "_launch", noting)
    return load


@pytest.fixture
def matmul():
    """Its `fp32_precision` is put back afterwards."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def arch(device):
    return "sm_90a" if device == "cpu" else None


@pytest.fixture
def uncompiled(device, monkeypatch):
    """For tests that on the CPU never look at a cubin, each of which would cost seconds."""
    if device == "cpu":
        from evtc.compiler import cuda
        from evtc.runtime.cache import Kernel

        monkeypatch.setattr(
            cuda, "compile_kernels", lambda sources, arch: [Kernel(*each, b"", 0, 0) for each in sources]
        )
