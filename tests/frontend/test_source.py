"""Finding a function's source. These need no torch: `python tests/frontend/test_source.py` runs them on any Python."""

import ast
import functools
import importlib.util
import linecache
import runpy
import sys
import tempfile
import unittest
from pathlib import Path

_spec = importlib.util.spec_from_file_location("_source", Path(__file__).parents[2] / "evtc/frontend/source.py")
source = sys.modules["_source"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(source)


def text_of(fn):
    definition = source.find_definition(fn.__code__)
    return definition and ast.unparse(definition.node)


class SourceTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.file = Path(folder.name, "model.py")

    def load(self, text, encoding="utf-8"):
        self.file.write_bytes(text.encode(encoding))
        return runpy.run_path(str(self.file))

    def test_lambdas_on_one_line(self):
        bodies = ["x + 1", "x + 1.0", "x + True", "x * 0.0", "x * -0.0", "x.a", "x.b", "[y for y in x]", "lambda x: x"]
        texts = [f"lambda x: {body}" for body in bodies]
        functions = self.load(f"fs = [{', '.join(texts)}]")["fs"]
        self.assertEqual([*map(text_of, functions), text_of(functions[-1](0))], [*texts, "lambda x: x"])

    def test_a_lambda_over_several_lines(self):
        fn = self.load("f = dict(a=1, b=lambda x: (\n  x + 1\n  if x\n  else 2\n))['b']")["f"]
        self.assertEqual(text_of(fn), "lambda x: x + 1 if x else 2")

    def test_wraps_gives_the_wrapper(self):
        @functools.wraps(text_of)
        def wrapper(x):
            return x

        self.assertIn("def wrapper", text_of(wrapper))

    def test_methods_closures_and_imported_names(self):
        scope = self.load(
            "from __future__ import annotations\ntry:\n  import math\nexcept ImportError:\n  pass\n"
            "class A:\n  @staticmethod\n  def f(k):\n    def g(x: B) -> C:\n      return [math.sqrt(k) for _ in x]\n"
            "    return g\n  def h(self):\n    return super().h() in {1, 2, 'a'}\n"
        )
        for fn in (scope["A"].f, scope["A"].f(1), scope["A"].h):
            self.assertIn(f"def {fn.__name__}(", text_of(fn))

    def test_an_edited_file(self):
        old = self.load("def f(x):\n    return x + 1\n")["f"]
        for text in ("def f(x):\n    return x + 2\n", "def f(x):\n    return (\n", "", "def f(y):\n    return y + 1\n"):
            self.file.write_text(text)
            linecache.clearcache()
            self.assertIsNone(text_of(old))

    def test_a_file_edited_and_loaded_again(self):
        self.assertIn("x + 1", text_of(self.load("def f(x):\n    return x + 1\n")["f"]))
        self.assertIn("x + 22", text_of(self.load("def f(x):\n    return x + 22\n")["f"]))

    def test_encodings_line_ends_and_tabs(self):
        for start, encoding in (("", "utf-8"), ("", "utf-8-sig"), ("# coding: latin-1\r\n", "latin-1")):
            linecache.clearcache()
            fn = self.load(f"{start}def größe(é):\r\n\tif é:\r\n\t\treturn 'ü'\r\n", encoding)["größe"]
            self.assertEqual(text_of(fn), "def größe(é):\n    if é:\n        return 'ü'")

    def test_a_notebook_cell(self):
        cell, name, scope = "import math\ndef f(x):\n    return math.sqrt(x)\n", "<ipython-input-1>", {}
        linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
        for statement in ast.parse(cell).body:
            exec(compile(ast.Module([statement], []), name, "exec"), scope)
        self.assertEqual(text_of(scope["f"]), "def f(x):\n    return math.sqrt(x)")

    def test_no_source(self):
        self.assertIsNone(text_of(eval("lambda x: x + 3")))


if __name__ == "__main__":
    unittest.main()
