"""For test_private: `python -m tests.without_private DEVICE each all` runs calls on a PyTorch that lacks some APIs.

Each case is a forked process. An API is missing while evtc is imported, and is then put back, as PyTorch needs it too.
"""

import contextlib
import functools
import json
import os
import re
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.fx.experimental.symbolic_shapes  # autograd imports it, which takes each process a second
from torch.testing import assert_close

SOURCE = Path(find_spec("evtc").origin).with_name("private.py").read_text(encoding="utf-8")
OPTIONAL = sorted({*re.findall(r'_optional\(\s*"([\w.]+)"', SOURCE), "autograd.forward_ad._current_level", "apply"})


class Missing:
    def __get__(self, instance, owner):
        raise AttributeError


@contextlib.contextmanager
def without(path):
    if path == "apply":  # the one in C, which no one can delete
        torch.autograd.function._SingleLevelFunction.apply = Missing()
        yield
        del torch.autograd.function._SingleLevelFunction.apply
        return
    *parts, name = path.split(".")
    owner = functools.reduce(getattr, parts, torch)
    if isinstance(owner, type):  # nor a method of a class in C, so the class goes
        owner, name = functools.reduce(getattr, parts[:-1], torch), parts[-1]
    kept = vars(owner).pop(name, None)
    yield
    if kept is not None:
        setattr(owner, name, kept)


def check(paths, device):
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(without(path))
        import evtc
    from tests.pytorch.kinds import KINDS, add, bend, results

    for name in KINDS if len(paths) > 1 else ["gemm"]:
        kind, tensors = KINDS[name], KINDS[name].tensors(device)
        for _ in range(3):
            assert_close(*(results(functools.partial(call, add), tensors) for call in (kind.fused, kind.stock)))
    a, b, other = (x.detach() for x in KINDS["gemm"].tensors(device, torch.float32))
    module = torch.get_device_module(device)
    module.synchronize()
    with module.stream(module.Stream()):
        for enabled in (False, False, False, True, True, True):
            with torch.autocast(device, torch.bfloat16, enabled):
                assert_close(evtc.gemm(a, b, bend, other), bend(a @ b, other), rtol=0, atol=0.02 if enabled else 1e-5)
                assert evtc.gemm(a, b).dtype == (a @ b).dtype


def main(device, *wanted):
    torch.set_num_threads(1)
    cases = {path: [path] for path in OPTIONAL if "each" in wanted} | ({"all": OPTIONAL} if "all" in wanted else {})
    for name, paths in cases.items():
        if not (child := os.fork()):
            try:
                check(paths, device)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, f"without {name}"
    print(json.dumps([*cases]))


if __name__ == "__main__":
    main(*sys.argv[1:])
