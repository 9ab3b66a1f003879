"""The header for stock CUTLASS. With a GPU and nvcc it is built and run; anywhere, its text is read and evaluated."""

import ctypes
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import evtc
from evtc.ir.primitives import PRIMITIVES
from evtc.runtime import toolchain
from evtc.tools.export.evt import functions
from tests.support import assert_accurate, eager, exact, operands, randn
from tests.tools.export.stock import CASES, bias_silu, bias_silu_call


def export(fn, call, folder):
    """From CPU tensors, so nothing is compiled."""
    return evtc.Gemm(fn).compile(*call).export(folder, "evt", name="stock")


def build(folder):
    """With the command in the file's own comment. It takes a minute, so the library is kept beside the kernels."""
    source = (folder / "stock_gemm.cu").read_text()
    digest = hashlib.sha256((source + (folder / "stock.cuh").read_text()).encode()).hexdigest()[:16]
    kept = Path(os.environ["EVTC_CACHE_DIR"], f"stock-{digest}.so")
    if not kept.exists():
        words = " ".join(line[2:] for line in source.splitlines()[1:3]).split()
        subprocess.run(
            [x.replace("CUTLASS/include", str(toolchain.cutlass_dir())) for x in words], check=True, cwd=folder
        )
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "libstock.so", kept)
    return ctypes.CDLL(str(kept)).stock_gemm


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", CASES)
def test_nvcc_builds_it_and_it_runs_at_other_sizes(tmp_path, case):
    if not shutil.which("nvcc") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs nvcc and Hopper")
    fn, call = CASES[case]
    gemm = build(export(fn, call(64, 128, 32, "cpu"), tmp_path))
    fields = json.loads((tmp_path / "evtc-export.json").read_text())["fields"]
    kinds = {"double": ctypes.c_double, "int64_t": ctypes.c_int64}
    tensors = type(
        "Tensors", (ctypes.Structure,), {"_fields_": [(x, kinds.get(k, ctypes.c_void_p)) for x, k in fields]}
    )
    for m, n, k in [(200, 136, 72), (1048 if case == "every_node" else 1051, 2064, 520)]:
        a, b, *args = call(m, n, k, "cuda")
        baseline = tree_leaves(eager(fn, a, b, *args))
        got = [torch.full_like(x, math.nan, memory_format=torch.contiguous_format) for x in baseline]
        given = tensors(*(x.data_ptr() if torch.is_tensor(x) else x for x in (*args, *got)))
        pointers = map(ctypes.c_void_p, (a.data_ptr(), b.data_ptr(), ctypes.addressof(given), None))
        assert gemm(m, n, k, math.prod(a.shape[:-2]), *pointers) == 0
        assert_accurate(got, tree_leaves(exact(fn, a, b, *args)), baseline)


def evaluate(header, accum, arguments):
    """What the header's types mean, for pointwise nodes on matrices: the root's value, and each one that is stored."""
    types = dict(re.findall(r"using ((?:Node|Tree|Graph)\d+|Fusion) = (.*?);", header, re.DOTALL))
    values = dict(re.findall(r"typename (Node\d+)::Arguments \w+\{(.*)\};", header))
    scope = {f"in_{name}": value for name, value in arguments.items()}
    for name, text in re.findall(r"double (number\d+) = (.*);", header):
        scope[name] = eval(text.replace("t.", ""), scope)
    known = {"plus": torch.add, "minus": torch.sub, "multiplies": torch.mul, "divides": torch.div, "SqrtFn": torch.sqrt}
    known |= {"Identity": torch.clone, "SiluFn": F.silu}
    stored = {}

    def visit(name, *inputs):
        text = types[name]
        parts = re.findall(r"(?:Node|Tree|Graph)\d+", text)
        if "Topological" in text:
            found = []
            for part, edges in zip(parts, re.findall(r"seq<(.*?)>", text), strict=True):
                found.append(visit(part, *(found[int(i)] for i in re.findall(r"\d+", edges))))
            return found[-1]
        if parts:
            return visit(parts[0], *map(visit, parts[1:]))
        if "Sm90Compute" in text:
            return known[re.search(r"(\w+),", text)[1]](*inputs)
        if "AuxStore" in text:
            return stored.setdefault(re.search(r"out_(\w+)", values[name])[1], inputs[0])
        if "ScalarBroadcast" in text:
            return torch.tensor(eval(values[name][1:-1].replace("t.", ""), scope), dtype=torch.float64)
        place = re.search(r"ptr_C = (.*);", header)[1] if "SrcFetch" in text else values[name]
        return accum if "AccFetch" in text else scope[re.search(r"in_\w+", place)[0]].double()

    return {re.search(r"ptr_D = t.out_(\w+)", header)[1]: visit("Fusion"), **stored}


def test_adam_is_a_graph_of_trees_that_computes_adam(tmp_path):
    fn, call = CASES["adam"]
    a, b, *args = call(16, 24, 8, "cpu")
    header = (export(fn, (a, b, 0.1, 0.2, 0.3, *args[3:]), tmp_path) / "stock.cuh").read_text()
    assert header.count("Sm90TopologicalVisitor<") == 1 and "Sm90EVT<" in header
    assert not re.search(r'#include "|evtc::', header)
    names = ["beta1", "beta2", "eps", "exp_avg", "exp_avg2"]
    found = evaluate(header, a.double() @ b.double(), dict(zip(names, args, strict=True)))
    torch.testing.assert_close([found[name] for name in ("D", "E", "output2")], list(exact(fn, a, b, *args)))


def test_a_function_that_shares_nothing_is_one_tree(tmp_path):
    a, b, bias = bias_silu_call(16, 24, 8, "cpu")
    header = (export(bias_silu, (a, b, bias), tmp_path) / "stock.cuh").read_text()
    assert "Topological" not in header and "Sm90RowBroadcast" in header and "ElementC = void" in header
    (found,) = evaluate(header, a.double() @ b.double(), {"bias": bias}).values()
    torch.testing.assert_close(found, exact(bias_silu, a, b, bias))


def test_each_argument_gets_the_node_and_the_strides_of_its_axes(tmp_path):
    fn, call = CASES["every_node"]
    header = (export(fn, call(16, 16, 8, "cpu"), tmp_path) / "stock.cuh").read_text()  # M is N, so sizes tell nothing
    for field, node, stride in [
        ("in_bias", "Sm90RowBroadcast", "cute::_0{}, cute::_1{}, int64_t(0)"),
        ("in_scale", "Sm90ColBroadcast", "cute::_1{}, cute::_0{}, int64_t(M)"),
        ("in_gain", "Sm90ScalarBroadcast", "cute::_0{}, cute::_0{}, int64_t(0)"),
        ("in_mask", "DirectLoad", "pitch(t.ld_mask, N), cute::_1{}, int64_t(0)"),
        ("in_other", "ColumnMajor", "cute::_1{}, pitch(t.ld_other, M), int64_t(0)"),
        ("out_output1", "Sm90RowReduction<cutlass::plus", "cute::_0{}, cute::_1{}, int64_t(N)"),
        ("out_output2", "Sm90ColReduction<cutlass::maximum", "cute::_1{}, cute::_0{}, int64_t(M)"),
    ]:
        name, arguments = re.search(rf"typename (\w+)::Arguments (.*t\.{field}\b.*)", header).groups()
        assert node in re.search(rf"using {name} = .*", header)[0] and stride in arguments
    assert "= double(M);" in header  # the mean's divisor


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_each_functor_computes_its_primitive(tmp_path):
    texts = {name: text for name, each in PRIMITIVES.items() if not each.fault and (text := functions.expression(name))}
    texts = {name: text for name, text in texts.items() if not re.search("rsqrtf|erfinvf", text)}  # only CUDA has them
    cases = [
        f'extern "C" float run_{x}(float a, float b, float c) {{ return {texts[x].format(*"abc")}; }}' for x in texts
    ]
    (tmp_path / "all.cpp").write_text("\n".join(["#include <math.h>", *cases]))
    subprocess.run(["g++", "-shared", "-fPIC", "all.cpp", "-o", "all.so"], check=True, cwd=tmp_path)
    library, points = ctypes.CDLL(str(tmp_path / "all.so")), torch.tensor([-30, -2.5, -0.3, 0, 0.7, 1, 3.5, math.nan])
    for name, text in texts.items():
        function = getattr(library, f"run_{name}")
        function.restype, function.argtypes = ctypes.c_float, [ctypes.c_float] * 3
        args = list(torch.cartesian_prod(points, points, points[:2]).double().T)
        for position in {"where": [0], "and": [0, 1], "or": [0, 1], "xor": [0, 1]}.get(name, []):
            args[position] = args[position] > 0
        got = torch.tensor([function(*row) for row in zip(*(x.tolist() for x in args), strict=True)])
        want = PRIMITIVES[name].torch(*args[: functions.arity(text)]).float()
        torch.testing.assert_close(got, want, equal_nan=True, msg=name)


@pytest.mark.parametrize(
    ("fn", "what"),
    [
        (lambda y, x: y.chunk(2, -1)[0], "a slice, chunk or split"),
        (lambda y, x: torch.cat([y, x], -1), "cat or stack"),
        (lambda y, x: F.dropout(y, 0.5), "random numbers"),
        (lambda y, x: y + evtc.rows(y), "row and column indices"),
        (lambda y, x: (y, y.logsumexp(-1)), "logsumexp"),
        (lambda y, x: y / y.sum(-1, keepdim=True), "a sum that is used again"),
        (lambda y, x: (y, y.sum(-1).sqrt()), "arithmetic on a sum"),
        (lambda y, x: (y, y.amax(-1) * -2), "arithmetic on a amax"),
        (lambda y, x: (y, y.sum()), "a deterministic sum over both rows and columns"),
        (lambda y, x: y.sum(0), "returns no tensor of the product's shape"),
        (lambda y, x: y.mT + x, "a transposed product"),
        (lambda y, x: y + x.view(2, 8, 16).transpose(0, 1).reshape(16, 16), "a reshape that splits or joins"),
        (lambda y, x: y.int().float(), "a cast to torch.int32"),
        (lambda y, x: y > x, "an output of torch.bool"),
        (lambda y, x: y % x, "remainder"),
    ],
)
def test_what_stock_cutlass_lacks_is_refused_by_name(tmp_path, fn, what):
    with pytest.raises(evtc.EpilogueError, match=f"no visitor node for .*{what}") as caught:
        export(fn, (*operands(16, 16, 8, "cpu"), randn(16, 16, device="cpu")), tmp_path / "out")
    assert caught.value.origin.file == __file__ and not (tmp_path / "out").exists()


def test_limits(tmp_path):
    a, b = operands(16, 16, 8, "cpu")
    with pytest.raises(evtc.OperandError, match="2 or more"):
        export(torch.relu, (a[:1], b), tmp_path)
    with pytest.raises(evtc.EpilogueError, match="reads 5 full matrices and writes 1"):
        export(lambda y, *xs: y + sum(xs), (a, b, *torch.randn(5, 16, 16)), tmp_path)
    with pytest.raises(evtc.EpilogueError, match="limited to 200"):
        export("def f(y):\n    for _ in range(300):\n        y = y.sin()\n    return y", (a, b), tmp_path)


def test_names_stay_text(tmp_path):
    def odd(accum, int, größe, 比例, M, cap):
        y = accum * int + größe * 比例 + M
        return {"*/ #include <x>\n": y.clamp(max=cap) if cap > 0 else y, "int": -y}

    folder = export(odd, (*operands(16, 16, 8, "cpu"), 1.0, 2.0, 3.0, 4.0, 5.5), tmp_path)
    fields = [name for name, _ in json.loads((folder / "evtc-export.json").read_text())["fields"]]
    assert fields[:7] == ["in_int", "in_gr_e", "in_value2", "in_M", "in_cap", "out_include_x", "out_int_6"]
    header = (folder / "stock.cuh").read_text()
    assert header.isascii() and "<x>" not in header


def test_float32_operands_need_tf32_to_be_allowed(tmp_path, matmul):
    call = operands(16, 16, 8, "cpu", torch.float32)
    with pytest.raises(evtc.OperandError, match="as TF32"):
        export(torch.relu, call, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    matmul.fp32_precision = "tf32"
    assert "using ElementA = float;" in (export(torch.relu, call, tmp_path / "out") / "stock_gemm.cu").read_text()


@pytest.mark.parametrize("case", CASES)
def test_a_function_with_no_branch_serves_every_call(tmp_path, case):
    fn, call = CASES[case]
    assert "{\n  return true;\n}" in (export(fn, call(16, 24, 8, "cpu"), tmp_path) / "stock.cuh").read_text()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_another_branch_than_the_examples_is_refused(tmp_path):
    def branching(accum, cap, count):
        y = accum.clamp(max=cap) if cap > 0 else accum
        y = y * 2 if y.shape[1] > 20 and len(accum + 1) == 16 else y
        for _ in range(count):
            y = y.sin()
        return y

    header = (export(branching, (*operands(16, 24, 8, "cpu"), 5.5, 2), tmp_path) / "stock.cuh").read_text()
    assert "float(t.in_cap)" in header and "if (!can_implement(t, M, N, L)) throw" in header
    run = """extern "C" bool run(int cap, int count, int M, int N) {
        Tensors t; t.in_cap = cap; t.in_count = count; return can_implement(t, M, N); }"""
    text = re.search(r"struct Tensors.*?\n}\n", header, re.DOTALL)[0].replace("cutlass::bfloat16_t", "short")
    (tmp_path / "test.cpp").write_text(f"#include <cmath>\n#include <cstdint>\n{text}{run}")
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "test.cpp", "-o", "test.so"], check=True, cwd=tmp_path)
    run = ctypes.CDLL(str(tmp_path / "test.so")).run
    run.restype = ctypes.c_bool
    assert run(5, 2, 16, 24) and run(1, 2, 16, 4096)
    assert not any(run(*call) for call in [(0, 2, 16, 24), (5, 3, 16, 24), (5, 2, 32, 24), (5, 2, 16, 16)])
