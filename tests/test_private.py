"""PyTorch's private APIs are named in one module, and eager calls outlive those that are only there for speed."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import evtc

ROOT = Path(evtc.__file__).parent
# The benchmark runs PyTorch's own kernels as rivals, and an exported package cannot import evtc.
EXEMPT = ("private.py", "tools/bench/", "tools/export/standalone/")
OF_PYTHON = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_getframe", "_lru_cache_wrapper"}
OF_TRANSFORMERS = {"_apply_gate", "_apply_post_expert_norm"}  # its hooks for an implementation of experts
OF_TRANSFORMERS |= {"_supports_sdpa", "_supports_flex_attn"}  # and what a model tells one of attention
AS_TEXT = {*dir(torch.nn.Module()), *dir(torch.Tensor), "_orig_mod", "_torchdynamo_orig_callable"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def private_names(tree, own):
    """Private imports from torch, private parts of a path from `torch`, and private attributes that are not `own`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names]
            yield from (x for x in paths if x.split(".")[0] == "torch" and any(map(is_private, x.split("."))))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            is_of_torch = path.startswith("torch.") or (node.attr in AS_TEXT and not path.startswith(("self.", "cls.")))
            if is_of_torch or node.attr not in own:
                yield path
        elif isinstance(node, ast.Constant) and (
            str(node.value).startswith("torch._") or (is_private(str(node.value)) and node.value in AS_TEXT)
        ):
            yield node.value


def test_no_other_module_names_a_private_api():
    trees = {x.relative_to(ROOT).as_posix(): ast.parse(x.read_text(encoding="utf-8")) for x in ROOT.rglob("*.py")}
    trees = {name: tree for name, tree in trees.items() if not name.startswith(EXEMPT)}
    own = OF_PYTHON.union(OF_TRANSFORMERS, *map(defined, trees.values()))
    assert {name: found for name, tree in trees.items() if (found := [*private_names(tree, own)])} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree",
        "torch.cuda._sleep(1)",
        "x.untyped_storage()._cdata",
        "getattr(module, '_forward_hooks')",
        "import_module('torch._inductor')",
    ],
)
def test_each_way_to_name_one_is_found(source):
    assert [*private_names(ast.parse(source), {"_sleep"})]


def run_without(device, *cases):
    command = [sys.executable, "-m", "tests.without_private", device, *cases]
    done = subprocess.run(command, cwd=ROOT.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_eager_calls_without_each_api_for_speed():
    done = run_without("cpu", "each", "all")
    assert {"_C._dynamo.guards.TensorGuards", "_C._is_any_autocast_enabled", "apply", "all"} <= set(done)


@pytest.mark.cuda
def test_gpu_calls_without_any_api_for_speed():
    assert run_without("cuda", "all") == ["all"]
