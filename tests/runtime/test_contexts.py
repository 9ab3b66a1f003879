"""A launch leaves its thread with the context that it had, or with none, so the thread's current GPU never moves."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

import evtc
from evtc.runtime import driver, launch
from evtc.tools.export.standalone import driver as standalone
from tests.support import operands

FIRST, SECOND = 100, 101  # two GPUs' contexts


class Driver:
    """One thread's stack of contexts, as CUDA keeps it."""

    def __init__(self, current, fails):
        self.stack, self.fails, self.launched_in = [current] * bool(current), fails, []

    def cuCtxGetCurrent(self):
        return 0, self.stack[-1] if self.stack else 0

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context] * bool(context)
        return (0,)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (0,)

    def cuCtxPopCurrent(self, *result):
        return 0, self.stack.pop()

    def launch(self, *args):
        self.launched_in.append(self.stack[-1])
        if self.fails:
            raise RuntimeError("the launch failed")


def evtcs(api, patch):
    patch.setattr(driver, "api", lambda: api)
    patch.setattr(driver, "primary_context", lambda device: FIRST + device)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    patch.setattr(launch, "current_device", lambda: 0)
    patch.setattr(launch, "raw_stream", lambda device: 0)
    patch.setattr(launch, "_Launch", lambda *args: SimpleNamespace(has_scalars=False, start=api.launch))
    launcher = launch.Launcher(SimpleNamespace(buffers=(), temporaries=()), [(SimpleNamespace(launches=[0]), None)])
    return lambda: launcher.run([SimpleNamespace(get_device=lambda: 1)], {})


def exported(api, patch):
    patch.setattr(standalone, "_call", lambda name, *args: getattr(api, name.removesuffix("_v2"))(*args))
    patch.setattr(standalone, "_context", lambda index: FIRST + index)
    patch.setattr(standalone, "_raw_stream", lambda index: 0)
    patch.setattr(standalone, "_CubinLaunch", lambda *args: api.launch)
    launcher = standalone.CubinLauncher([{"formulas": {"steps": [], "results": []}, "host_tensors": []}], None)
    return lambda: launcher.run(torch.device("cuda", 1), [], [])


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("current", [0, FIRST, SECOND])
@pytest.mark.parametrize("launcher", [evtcs, exported])
def test_a_launch_on_the_second_gpu(launcher, current, fails, monkeypatch):
    api = Driver(current, fails)
    run, before = launcher(api, monkeypatch), list(api.stack)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="the launch failed") if fails else contextlib.nullcontext():
            run()
        assert api.stack == before
    assert api.launched_in == [SECOND] * 2


@pytest.mark.cuda
def test_a_new_thread_keeps_its_gpu():
    a, b = operands(70, 40, 24, f"cuda:{torch.cuda.device_count() - 1}")
    want, found = evtc.gemm(a, b), []
    thread = threading.Thread(target=lambda: found.extend([evtc.gemm(a, b), torch.cuda.current_device()]))
    thread.start()
    thread.join()
    assert torch.equal(found[0], want) and found[1] == 0
