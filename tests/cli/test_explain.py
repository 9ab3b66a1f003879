"""`evtc explain`, and the picture of a graph."""

import itertools
import re
from xml.etree import ElementTree

import pytest
import torch

import evtc
from evtc.ir import picture
from evtc.ir.text import from_text
from evtc.runtime import cache

SVG = "{http://www.w3.org/2000/svg}"
SPEC = evtc.TensorSpec((8, 16), torch.float32)


@pytest.fixture
def explain(command, tmp_path):
    def run(source, *words, **options):
        (tmp_path / "model.py").write_text(f"import torch\n{source}", encoding="utf-8")
        return command("explain", tmp_path / "model.py", *words, **options)

    return run


def test_every_step_is_shown(command):
    printed = command("explain", "bias_gelu", "--arg", "bias=N", "--shape", "4096x4096x1024", "--arch", "sm_90a")
    _, ir, simplified, tree, backward, source, kernels = re.split(r"\n== .* ==\n", printed)
    assert from_text(ir).accumulator is from_text(simplified).accumulator is not None
    assert "row broadcast bias (bfloat16)" in tree and "a product over K = 1024" in tree
    assert len(from_text(backward).outputs) == 2 and "grad_accum, grad_bias" in backward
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
    assert "pass through" in explain("def f(x): return x + 1", "--show", "backward")
    assert "interpreter" in explain("def f(x): return x + 1", "--dtype", "float64")


def test_a_refusal_points_at_the_line(explain):
    printed = explain("def f(x):\n if x > 0: return x", status=1)
    assert re.search(r"(?s)^evtc explain: .*model.py:3.*\^.*torch.where", printed)


def boxes(svg):
    """Each one's title, left, right and top."""
    for group in ElementTree.fromstring(svg).iter(f"{SVG}g"):
        (x, y), width = map(float, re.findall(r"[-\d.]+", group.get("transform"))), float(group[0].get("width"))
        yield group[1].text, x - width / 2, x + width / 2, y


def test_the_picture_is_written_or_the_reason_given(command, tmp_path):
    command("explain", "swiglu", "--show", "ir", "--svg", tmp_path / "graph.svg")
    titles = [box[0] for box in boxes((tmp_path / "graph.svg").read_text(encoding="utf-8"))]
    assert sorted(titles) == ["accum", "mul", "output0", "silu", "slice", "slice"]
    assert "No such file" in command("explain", "swiglu", "--svg", tmp_path / "no" / "graph.svg", status=1)


def test_a_trace_draws_itself_with_no_box_over_another():
    examples = dict.fromkeys(["accum", "param", "exp_avg", "exp_avg_sq"], SPEC) | {"step": 1}
    svg = evtc.trace(evtc.epilogues.adam, examples)._repr_svg_()
    drawn = list(boxes(svg))
    assert {"accum", "exp_avg_sq", "sqrt"} <= {box[0] for box in drawn} and "1 - beta1" in svg
    assert all(0 <= left < right <= float(ElementTree.fromstring(svg).get("width")) for _, left, right, _ in drawn)
    for one, other in itertools.combinations(drawn, 2):
        assert one[3] != other[3] or one[2] < other[1] or other[2] < one[1]


def test_names_stay_text_in_a_picture():
    svg = evtc.trace(lambda accum: {"</text><a>&\0\ud800": accum, "k": accum * 0 + 1}, {"accum": SPEC})._repr_svg_()
    assert "</text><a>&??" in [box[0] for box in boxes(svg)]


def test_a_graph_too_large_to_draw_is_shown_as_text():
    source = f"def f(accum):\n for _ in range({picture.MAX_BOXES}): accum = accum.sin()\n return accum"
    traced = evtc.trace(source, {"accum": SPEC})
    assert traced._repr_svg_() is None
    with pytest.raises(evtc.EpilogueError, match="at most 400"):
        picture.to_svg(traced.graph)
