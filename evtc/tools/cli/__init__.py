"""The `evtc` command. A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from evtc.errors import EvtcError

_COMMANDS = {
    "doctor": ("evtc.tools.cli.doctor", "check the driver, GPU, compiler, headers and cache"),
    "explain": ("evtc.tools.cli.explain", "show how a function is compiled, from its graph to its kernels"),
    "bench": ("evtc.tools.bench.command", "time a function beside eager PyTorch and torch.compile"),
    "fit": ("evtc.tools.fit", "time many tilings on this GPU, and fit the cost model to them"),
    "export": ("evtc.tools.export.command", "write a function's kernels out, for use without compiling"),
    "cache": ("evtc.tools.cli.cache", "size, list or clear the kernel cache"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 for what evtc refuses or finds wrong, and 2 for a command line that does not parse."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a user's names, or "×"
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser(next((word for word in words if not word.startswith("-")), None))
    args = parser.parse_args(words or ["--help"])
    try:
        with _logging(args.verbose):
            status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (EvtcError, OSError) as error:
        print(f"evtc {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser(asked: str | None) -> argparse.ArgumentParser:
    """Only the subcommand that is asked for is imported."""
    parser = argparse.ArgumentParser(prog="evtc", description="Compiles a PyTorch function into a GEMM's epilogue.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (path, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == asked:
            module = importlib.import_module(path)
            command.add_argument("-v", "--verbose", action="store_true", help="log each compile")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("evtc"), logging.StreamHandler()
    level = logger.level
    handler.setFormatter(logging.Formatter("evtc: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
