"""`evtc explain`, and the picture of a graph."""

import re
import shutil
from xml.etree import ElementTree

import pytest
import torch

import evtc
from evtc.compiler import cuda
from evtc.ir import picture
from evtc.ir.text import from_text
from evtc.runtime import cache

SVG = "{http://www.w3.org/2000/svg}"
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
SPEC = evtc.TensorSpec((8, 16), torch.float32)


@pytest.fixture
def explain(command, tmp_path, monkeypatch):
    """It compiles no kernel, which would take seconds."""
    monkeypatch.setattr(cuda, "compile_kernels", lambda sources, _: [cache.Kernel(*x, b"", 0, 0) for x in sources])

    def run(source, *words, **options):
        (tmp_path / "model.py").write_text(f"import torch\n{source}", encoding="utf-8")
        return command("explain", tmp_path / "model.py", *words, **options)

    return run


def test_every_step_is_shown(command):
    printed = command("explain", "bias_gelu", "--arg", "bias=N", "--shape", "4096x4096x1024", "--arch", "sm_90a")
    _, ir, simplified, tree, backward, source, kernels = re.split(r"\n== .* ==\n", printed)
    assert from_text(ir).accumulator is from_text(simplified).accumulator is not None
    assert "row broadcast bias (bfloat16)" in tree and "a product over K = 1024" in tree
    assert len(from_text(backward).outputs) == 3 and "grad_x, grad_weight, grad_bias" in backward
    name = re.search(r"(evtc_bias_gelu_hopper_\w+): \d+ registers, 0 bytes spilled", kernels)[1]
    assert f"{name}(__grid_constant__" in source


def test_the_graph_differs_after_the_passes_and_needs_no_compile(explain, monkeypatch):
    monkeypatch.setattr(cache, "_obtain", None)
    before, after = (explain("def f(x): return -(-x).relu().neg()", "--show", part) for part in ("ir", "simplified"))
    assert (before.count("neg("), after.count("neg(")) == (3, 1)


def test_a_tree_names_each_kind_of_read_and_writes_a_shared_value_once(explain):
    source = "def f(x, r, t, s, lr):\n y = (x * r + t) * (1 - lr)\n return y * s, y.amax(-1)"
    args = [word for spec in ("r=Mx1", "t=MxN", "s=scalar", "lr=0.1") for word in ("--arg", spec)]
    first, second = explain(source, *args, "--show", "tree").split("stage 2")
    for label in ["column broadcast r", "load t", "scalar load s", "scalar 1 - lr", "%1 = mul  # y, line 3"]:
        assert first.count(label) == 1
    assert first.count("─ %1") == 2 and "amax over each tile's columns" in first and "no product" in second


def test_a_long_chain_stays_on_the_page(explain):
    tree = explain("def f(x):\n for _ in range(150): x = x.sin() + x\n return x", "--show", "tree")
    assert tree.count("sin") == 150 and max(map(len, tree.splitlines())) < 80
    tree = explain("def f(x):\n for _ in range(150): x = x.sin()\n return x", "--show", "tree")
    assert tree.count("sin") == 150 and max(map(len, tree.splitlines())) < 80


def test_a_function_may_read_its_files_tensors(explain):
    source = "TABLE = torch.ones(4096)\ndef f(x): return x * TABLE"
    assert "row broadcast TABLE" in explain(source, "--show", "tree")
    assert "__grid_constant__" in explain(source, "--show", "source")


def test_what_has_no_backward_or_kernel_says_so(explain):
    assert "no output has a gradient" in explain("def f(x): return x > 0", "--show", "backward")
    assert "interpreter" in explain("def f(x): return x + 1", "--dtype", "float64")


BLOCK = """import evtc
@evtc.fuse(precise=True)
def block(x, w1, w2, scale=0.5):
    hidden = (x @ w1.T).relu()
    return x + hidden @ w2.T * scale
"""


def test_the_schedule_of_a_fused_function(explain):
    args = ["--shape", "512x256x64", *(word for spec in ("x=MxK", "w1=NxK", "w2=KxN") for word in ("--arg", spec))]
    first, second, spent = explain(BLOCK, *args, "--show", "schedule").splitlines()
    assert re.fullmatch(
        r"1\. evtc_block_\w+: x, w1 -> hidden bfloat16\[512, 256\] \(262,144 bytes, until step 2\)", first
    )
    assert second.startswith("2. evtc_block_") and re.fullmatch(r"compiled in [0-9.]+ s", spent)
    printed = explain(BLOCK, *args, "--grad")
    assert printed.count("stage ") == 2 and "saved for backward" in printed and "grad_w2" in printed
    assert "It takes x, w1, w2, scale" in explain(BLOCK, "--arg", "y=N", status=1)
    assert "--groups does not go" in explain(BLOCK, *args, "--groups", "2", status=1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--call mlp --weights 2", "hidden bfloat16[512, 128] (131,072 bytes"),
        ("--groups 4", "a, b, offs -> output0 bfloat16[512, 128]"),
    ],
)
def test_the_schedule_of_other_calls(explain, options, expected):
    source = "def f(x):\n gate, up = x.chunk(2, -1)\n return gate.sigmoid() * up"
    assert expected in explain(source, "--shape", "512x256x64", *options.split())


def test_the_schedule_of_attention(explain):
    printed = explain("def f(x): return x.tanh()", "--call", "attention", "--shape", "256x512x64", "--grad")
    assert (
        "tanh(" in printed and "q bfloat16[1, 1, 256, 64]" in printed and re.search(r"1\. evtc_f\w+: q, k, v", printed)
    )


def test_a_refusal_points_at_the_line(explain):
    printed = explain("def f(x):\n if x > 0: return x", status=1)
    assert re.search(r"(?s)^evtc explain: .*model.py:3.*\^.*torch.where", printed)


def titles(svg):
    boxes = (group for group in ElementTree.fromstring(svg).iter(f"{SVG}g") if group.get("class") == "node")
    return [box.find(f"{SVG}text").text for box in boxes]


@needs_graphviz
def test_the_picture_is_written_or_the_reason_given(command, tmp_path):
    command("explain", "swiglu", "--show", "ir", "--svg", tmp_path / "graph.svg")
    assert sorted(titles((tmp_path / "graph.svg").read_text(encoding="utf-8"))) == [
        "accum",
        "mul",
        "output0",
        "silu",
        "slice",
        "slice",
    ]
    assert "No such file" in command("explain", "swiglu", "--svg", tmp_path / "no" / "graph.svg", status=1)


@needs_graphviz
def test_a_trace_draws_itself():
    examples = dict.fromkeys(["accum", "param", "exp_avg", "exp_avg_sq"], SPEC) | {"step": 1}
    svg = evtc.trace(evtc.epilogues.adam, examples)._repr_svg_()
    assert {"accum", "exp_avg_sq", "sqrt"} <= set(titles(svg)) and any("1 - beta1" in x for x in titles(svg))


@needs_graphviz
def test_names_stay_text_in_a_picture():
    name = '</text><a>&amp;"]\\N\\'
    svg = evtc.trace(lambda accum: {f"{name}\0\ud800": accum, "k": accum * 0 + 1}, {"accum": SPEC})._repr_svg_()
    assert f"{name}??" in titles(svg)


def test_without_graphviz_a_picture_says_what_to_install(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install graphviz" in command("explain", "swiglu", "--svg", tmp_path / "graph.svg", status=1)
    with pytest.warns(UserWarning, match="needs Graphviz"):
        assert evtc.trace(torch.relu, {"accum": SPEC})._repr_svg_() is None


def test_a_graph_too_large_to_draw_is_shown_as_text():
    source = f"def f(accum):\n for _ in range({picture.MAX_BOXES}): accum = accum.sin()\n return accum"
    traced = evtc.trace(source, {"accum": SPEC})
    assert traced._repr_svg_() is None
    with pytest.raises(evtc.EpilogueError, match="at most 400"):
        picture.to_svg(traced.graph)
