"""An exported folder. Its manifest gives the format, the kind and the files, which a later export may replace."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evtc.errors import OperandError

FORMAT = 1
MANIFEST = "evtc-export.json"

Contents = tuple[dict[str, bytes], dict[str, Any]]  # files by relative path, and facts for the manifest


class Folder:
    def __init__(self, path: str | os.PathLike[str], kind: str) -> None:
        self.path, self.kind = Path(path).expanduser().absolute(), kind
        self.earlier = self._read()

    def _read(self) -> dict[str, Any]:
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return {}
        advice = "Export to a new or empty folder."
        if not (self.path / MANIFEST).is_file():
            raise OperandError(f"{self.path} holds something other than an export", advice=advice)
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                reason = f"is an export in format {manifest['format']}, and this evtc knows format {FORMAT}"
            elif manifest["kind"] != self.kind:
                reason = f"is an export of the kind {manifest['kind']!r}"
            elif not all(
                (self.path / file).resolve().is_relative_to(self.path.resolve()) for file in manifest["files"]
            ):
                reason = "has a manifest that lists files outside it"
            else:
                return manifest
        except (LookupError, TypeError, ValueError):
            reason = f"has a damaged {MANIFEST}"
        raise OperandError(f"{self.path} {reason}", advice=advice)

    def write(self, files: Mapping[str, bytes], facts: Mapping[str, Any], keep: bool = False) -> None:
        """The earlier export's files go, unless `keep`. Any that the user has added stay."""
        earlier = set(self.earlier.get("files", ()))
        for name in () if keep else earlier.difference(files):
            (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it stops at the first folder that holds anything, as the root does
                os.removedirs((self.path / name).parent)
        listed = sorted(earlier.union(files) if keep else files)
        manifest = json.dumps({"format": FORMAT, "kind": self.kind, **facts, "files": listed}, indent=1) + "\n"
        # The manifest is first, so that an interrupted export can be made again.
        for name, data in {MANIFEST: manifest.encode(), **files}.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)
