"""The script of a process that compiles for `compilers.py`. Its arguments are its parent's NVRTC and `sys.path`."""

import ctypes
import json
import os
import pickle
import sys
import types
from pathlib import Path


def main() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no reply
    for library in json.loads(sys.argv[1]):
        ctypes.CDLL(library)
    sys.path[:] = sys.argv[2:]
    # The package's own `__init__` would import torch, which takes longer than a compile.
    package = sys.modules["evtc"] = types.ModuleType("evtc")
    package.__path__ = [str(Path(__file__).absolute().parents[2])]
    from evtc.errors import EvtcError
    from evtc.runtime.cache import compile_kernel

    while requests.peek(1):
        reply: object
        try:
            reply = compile_kernel(*pickle.load(requests))
        except EvtcError as error:
            reply = error
        replies.write(b"done\n" + pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    main()
