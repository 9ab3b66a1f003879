"""The list of ops in docs/language.md, made from the table of ops. `python -m tests.op_list` rewrites it."""

import importlib
import pkgutil
import re
import runpy
import warnings
from pathlib import Path
from unittest import mock

from evtc.frontend import ops
from evtc.frontend.ops import table

PAGE = Path(__file__).parents[1] / "docs" / "language.md"
_LIST = re.compile(r"^\| family \| ops \|\n(\|.*\n)*", re.MULTILINE)


def _names(module):
    """What a module registers, found by running it again against an empty table."""
    register, properties = mock.Mock(), {}
    with mock.patch.multiple(table, register=register, PROPERTIES=properties), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it has already been imported
        runpy.run_module(module)
    spellings = [call.args[1] for call in register.call_args_list]
    names = {re.sub(r"^(torch(\.special|\.linalg)?|F|Tensor)\.(?=\w+$)", "", each) for each in spellings}
    plain = {name for name in names if "__" not in name and not (name.endswith("_") and name[:-1] in names)}
    return sorted({*plain, *properties}, key=lambda name: ("." in name, name.lower(), name))


def op_list():
    rows = ["| family | ops |", "|---|---|"]
    for each in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        if each.name != table.__name__ and (names := _names(each.name)):
            family = importlib.import_module(each.name).__doc__.split(".")[0]
            rows.append(f"| {family} | {' '.join(f'`{name}`' for name in names)} |")
    return "\n".join(rows) + "\n"


def current_page():
    text, count = _LIST.subn(lambda match: op_list(), PAGE.read_text(encoding="utf-8"))
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
