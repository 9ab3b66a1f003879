"""How source is encoded, and what its variables are called, change neither results nor where an error points."""

import re
import runpy

import pytest
import torch
from torch.testing import assert_close

import evtc
from tests.frontend.common import N, generated
from tests.support import check, operands, randn

SOURCE = """\
def größe(é, gewicht):
    if gewicht is not None:
        é = é * gewicht + len("ü¿")  # à part
    return é.relu()
def kaputt(é):
    return (len("üü"), é.cumsum(0))
"""
FORMS = {
    "CRLF": (SOURCE.replace("\n", "\r\n"), "utf-8"),
    "CR": (SOURCE.replace("\n", "\r"), "utf-8"),
    "BOM": ("\ufeff" + SOURCE, "utf-8"),
    "tabs": (SOURCE.replace("    ", "\t").replace(", ", ",\t"), "utf-8"),
    "form feeds": (SOURCE.replace("def ", "\fdef ").replace(", ", ",\f"), "utf-8"),
    "separators": (SOURCE.replace("à part", "\u2028 \x85 \x1c \v"), "utf-8"),
    "cookie": (SOURCE.replace("def größe(é, gewicht):", "# coding: latin-1\ndef größe(é, gewicht):"), "latin-1"),
    "no last newline": (SOURCE.rstrip(), "utf-8"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_file", [True, False], ids=["file", "string"])
def test_forms_of_source(form, in_file, ab, tmp_path):
    text, encoding = FORMS[form]
    if in_file:
        file = tmp_path / 'mo"dèle * 重.py'
        file.write_bytes(text.encode(encoding))
        scope = runpy.run_path(str(file))
    else:
        scope = evtc.epilogue(text).function.__globals__
    check(scope["größe"], *ab, torch.randn(N, device=ab[0].device))
    with pytest.raises(evtc.EpilogueError) as caught:
        evtc.gemm(*ab, scope["kaputt"])
    assert caught.value.origin.line == 6 + (form == "cookie")
    assert str(caught.value).split("\n")[2:4] == ['    return (len("üü"), é.cumsum(0))', " " * 23 + "^" * 8]


@pytest.mark.parametrize(("name", "columns"), [("重み", 4), ("e\u0301", 1), ("\U0001d465", 1), ("कुल", 2)])
def test_a_caret_counts_a_terminals_columns(name, columns, ab):
    with pytest.raises(evtc.EpilogueError) as caught:
        evtc.gemm(*ab, f"lambda {name}: {name}.cumsum")
    assert str(caught.value).split("\n")[3] == " " * (13 + columns) + "^" * (columns + 7)


WORDS = """
    auto float int template this new operator namespace register union asm not_eq NULL NAN INFINITY EOF errno stdin
    CUTLASS_DEVICE __CUDA_ARCH__ __global__ __LINE__ _Pragma threadIdx warpSize sqrtf params tile at parts i f F Fn
    Tree0 tree0 Pass Fragment kPasses visit each bf16 evtc v1 v2 x_v3 _ _1 a b fn self args kwargs accum accumulator
    seed value inputs output0 grad_output0 grad_a saved_accum saved_a é è 重み 偏り вес मान मीन a·b
"""
NAMES = [*WORDS.split(), "long_" * 20 + "a", "long_" * 20 + "b"]
PLAIN = [f"name{i}" for i in range(len(NAMES))]


def named(names):
    """Each name is a local variable in one function, and a parameter in another: a row, a column or a number."""
    steps = "".join(f"    {new} = {old} * 0.99 + 0.01\n" for old, new in zip(["x", *names], names, strict=False))
    terms = " + ".join(f"{name} * {1 / (2 + i)}" for i, name in enumerate(names))
    return evtc.epilogue(
        f"def helper(x):\n{steps}    return {names[-1]}\n"
        f"def {names[0]}(x, {', '.join(names)}):\n    return (helper(x) + {terms}).tanh()"
    )


def named_call(device):
    a, b = operands(37, N, 16, device)
    shapes = {0: (N,), 9: (37, 1)}
    args = [
        randn(*shape, device=device, scale=0.3).requires_grad_() if (shape := shapes.get(i % 18)) else (-0.9) ** i
        for i in range(len(NAMES))
    ]
    return a.requires_grad_(), b, args


def test_names_change_no_bit(device):
    a, b, args = named_call(device)
    fn, plain = named(NAMES), named(PLAIN)
    keywords = dict(zip(NAMES, args, strict=True))
    leaves = [a, *filter(torch.is_tensor, args)]
    got, want = evtc.gemm(a, b, fn, **keywords), check(plain, a, b, *args)
    assert_close(*([y, *torch.autograd.grad(y.sum(), leaves)] for y in (got, want)), rtol=0, atol=0)
    assert list(evtc.trace(fn, {"x": want, **keywords}).inputs) == ["x", *keywords]


def test_names_change_nothing_but_names_in_a_kernel():
    a, b, args = named_call("meta")
    with torch.no_grad():
        (kernel,) = evtc.Gemm(named(NAMES), arch="sm_90a").compile(a, b, *args).kernels
    assert kernel.cubin and "template_v" in kernel.source
    ours, plain = ("".join(generated(named(names), a, b, *args)) for names in (NAMES, PLAIN))
    name = re.compile(r"\b(\w+_)?v(?=\d+\b)|\bevtc_\w+")
    assert ours.isascii() and name.sub("", ours) == name.sub("", plain)


def test_keys_stay_text(device):
    keys = ['"); asm("trap;"); //', "*/ \\\n#error", "\0\udc80", "", "1", 1, "{0}", "%accum"]
    table = {key: randn(N, device=device) for key in keys[:3]} | dict.fromkeys(keys[3:], 0.5)

    def fn(x, table):
        return {keys[0]: sum(x * each for each in table.values()), keys[1]: -x, keys[2]: x.amax(-1)}

    a, b = operands(37, N, 16, device)
    check(fn, a, b, table)
    source = "".join(generated(fn, a, b, table))
    assert source.isascii() and not re.search(r"asm\(|#error|\*/|\0", source)


def test_a_function_that_moves_down_its_file_keeps_its_kernels():
    a, b = operands(37, N, 16, "meta")
    source = "def fn(x):\n    y = x.exp() + 1\n    return y.log(), y.amax(-1)"
    first, moved = (generated(above + source, a.requires_grad_(), b) for above in ("", "\n\n"))
    assert first == moved
