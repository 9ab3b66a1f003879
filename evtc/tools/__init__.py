"""The command, export and the benchmark. They build on the API, and so it is from here that it learns to export."""

from pathlib import Path
from typing import Any

from evtc.api.report import Compiled


def _export(*args: Any) -> Path:
    from evtc.tools.export import export  # which `import evtc` need not wait for

    return export(*args)


Compiled.exporter = _export
