import importlib
import itertools
import json
import sys

import pytest
import torch

from evtc.export.tape import Recorder

_names = (f"exported_{number}" for number in itertools.count())


@pytest.fixture
def extension(device, tmp_path, monkeypatch):
    """Exports compiled calls and imports the package.

    On the CPU the interpreter takes the place of each program's launches, so that everything around them still runs.
    """
    runners, program = {}, Recorder.program

    def noting(self, runner, tensors):
        outputs = program(self, runner, tensors)
        runners[json.dumps(self.programs[-1]["launches"])] = runner, self.numbers, len(tensors)
        return outputs

    def interpret(launcher, device, tensors, numbers):
        runner, names, count = runners[json.dumps(launcher._launches)]
        inputs, seed = tensors[: len(runner.names)], tensors[len(runner.names) : count]
        assert all(x.data_ptr() % 16 == 0 for x in tensors if x.dim())
        results = runner(inputs, dict(zip(names, numbers, strict=True)), (), *seed)
        for output, result in zip(tensors[count:], results, strict=False):
            output.copy_(result)

    def load(first, *others, **options):
        name = next(_names)
        monkeypatch.syspath_prepend(first.export(tmp_path / name, name=name, also=others, **options))
        package = importlib.import_module(name)
        if device == "cpu":
            driver = sys.modules[f"{name}._runtime.driver"]
            monkeypatch.setattr(driver, "describe", lambda device: ("sm_90a", 132))
            monkeypatch.setattr(driver.Launcher, "run", interpret)
        return package

    monkeypatch.setattr(Recorder, "program", noting)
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
        from evtc.plans import cuda
        from evtc.runtime.cache import Kernel

        def blank(name, source, arch):
            return Kernel(name, source, b"", 0, 0)

        monkeypatch.setattr(cuda, "compile_kernels", lambda sources, arch: [blank(*each, arch) for each in sources])
