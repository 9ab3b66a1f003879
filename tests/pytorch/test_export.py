"""torch.export, the text that it stores, and tensors with no data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import evtc
from evtc.pytorch import migrations, serialized
from tests.pytorch.common import assert_same, leaf, step


class Model(torch.nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.first = evtc.nn.FusedLinear(8, 16, activation="gelu", device=device)
        self.mlp = evtc.nn.FusedMLP(16, 24, activation="swiglu", device=device)
        self.loss = evtc.nn.LinearCrossEntropyLoss(16, 11, reduction="none", device=device)

    def forward(self, x, target):
        hidden = self.first(x)
        return self.loss(self.mlp(hidden), target), evtc.gemm(x, self.first.weight.mT, lambda y: y * hidden / len(x.mT))


def batch(m, device="cpu"):
    return torch.randn(m, 8, device=device), torch.randint(11, (m,), device=device)


def export(model, **options):
    rows = torch.export.Dim("rows")
    return torch.export.export(model, batch(9), dynamic_shapes=({0: rows}, {0: rows}), **options)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_sizes_and_trains(strict):
    model = Model()
    with torch.no_grad():
        program = export(model, strict=strict)
    assert [node.target for node in program.graph.nodes].count(torch.ops.evtc.call.default) == 4
    for m in (9, 30, 1):
        assert_same(program.module(), model, *batch(m), parameters=model.parameters())
    assert_same(program.run_decompositions().module(), model, *batch(5), parameters=model.parameters())


def test_a_saved_program_runs_in_a_new_process(tmp_path):
    model, args = Model(), batch(13)
    torch.export.save(export(model), tmp_path / "model.pt2")
    torch.save((args, model(*args)), tmp_path / "data.pt")
    script = """if True:
        import torch, evtc
        args, want = torch.load("data.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(*args), want)
    """
    environment = {**os.environ, "PYTHONPATH": str(Path(evtc.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("is_method", [False, True])
def test_a_fused_forward_is_exported(is_method, device):
    class Layer(torch.nn.Linear):
        @evtc.fuse
        def forward(self, x):
            return F.linear(x, self.weight, self.bias).relu()

    layer, x = Layer(8, 5, device=device), batch(9, device)[0]
    if not is_method:
        layer.forward = evtc.fuse(lambda x: (x @ x.T).relu())
    program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    x = batch(30, device)[0]
    assert_close(program.module()(x), (F.linear(x, layer.weight, layer.bias) if is_method else x @ x.T).relu())


def test_an_exported_program_writes_to_out():
    class Update(torch.nn.Module):
        def forward(self, a, b, total):
            return evtc.gemm(a, b, lambda y: (total + y, y.sum(1)), out=(total, None))[1]

    a, b, total = torch.randn(9, 8), torch.randn(8, 5), torch.randn(9, 5)
    program, want = torch.export.export(Update(), (a, b, total.clone())), total + a @ b
    assert_close((program.module()(a, b, total), total), ((a @ b).sum(1), want))


def test_an_exported_program_refuses_another_dtype():
    program = torch.export.export(evtc.nn.FusedLinear(8, 4), batch(3)[:1]).module()
    with pytest.raises(evtc.OperandError, match=r"was traced for torch\.float32"):
        program.double()(torch.randn(3, 8, dtype=torch.float64))


# Programs that were saved with this text must keep running: a change to it needs a new format, and a reader for this.
FORMAT_1 = {
    "format": 1,
    "build": "any",
    "kind": "gemm",
    "body": {
        "name": "scaled",
        "graph": '%accum: float32[2] = input["accum"]()\n%scale: float = number["scale"]()\n'
        "%2: float32[0] = scalar(%scale)\n%3: float32[2] = mul(%accum, %2)\n"
        "inputs %accum, %scale\naccumulator %accum\nreturn %3",
        "operands": ["a", "b"],
        "transposed": False,
        "options": {"arch": None, "config": None, "precise": False, "recompute": None},
    },
}
FORMAT_2 = {
    "format": 2,
    "build": "any",
    "graph": '%a: float32[2] = input["a"]()\n'
    '%b: float32[2] = input["b"]()\n'
    '%scale: float = number["scale"]()\n'
    "%3: float32[2] = matmul[1](%a, %b)\n"
    "%4: float32[0] = scalar(%scale)\n"
    "%5: float32[2] = mul(%3, %4)\n"
    "inputs %a, %b, %scale\n"
    "return %5",
    "settings": {
        "name": "scaled",
        "options": {"arch": None, "config": None, "precise": False, "recompute": None, "autotune": False},
        "has_library": False,
        "is_listed": False,
        "added": [],
        "is_backward": False,
        "may_pass": False,
        "may_join": False,
    },
    "operands": 2,
    "leaves": [],
}


def test_the_stored_format():
    def scaled(accum, scale):
        return accum * scale

    a, b = torch.randn(9, 8), torch.randn(8, 5)
    graph = make_fx(lambda a, b: evtc.gemm(a, b, scaled, 0.5), pre_dispatch=True)(a, b).graph
    program, numbers = next(node.args[:2] for node in graph.nodes if "evtc" in str(node.target))
    assert ({**json.loads(program), "build": "any"}, numbers) == (FORMAT_2, '[{"scale": 0.5}]')
    for stored in (FORMAT_1, FORMAT_2):
        assert_close(torch.ops.evtc.call(json.dumps(stored), numbers, [a, b], [], []), [a @ b * 0.5])


def test_format_1_keeps_its_options():
    stored = {**FORMAT_1, "body": {**FORMAT_1["body"], "autotune": True}}
    stored["body"]["options"] = {**stored["body"]["options"], "precise": True}
    text = migrations.upgraded(json.dumps(stored), '[{"scale": 0.5}]', [torch.ones(2, 2)] * 2)
    options = serialized.load(text).settings.options
    assert options.autotune and options.precise


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({**FORMAT_2, "format": 3}), "Upgrade evtc"),
        ("{", "malformed"),
        ('{"format": 1, "kind": "gemm"}', "malformed"),
    ],
    ids=["newer", "not JSON", "incomplete"],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(evtc.EvtcError, match=message):
        torch.ops.evtc.call(text, "[{}]", [torch.ones(2, 2)] * 2, [], [])


def test_make_fx_records_a_call_that_has_run_before():
    def fn(a, b):
        return evtc.gemm(a, b, F.silu)

    a, b = torch.randn(9, 8), torch.randn(8, 5)
    fn(a, b)
    assert_close(make_fx(fn)(a, b)(a + 1, b), fn(a + 1, b))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has none")
def test_jit_trace_is_refused():
    with pytest.raises(evtc.OperandError, match=r"Use torch\.export"):
        torch.jit.trace(lambda a: evtc.gemm(a, a), torch.randn(4, 4))


def described(model, device):
    results, gradients = step(model, batch(9, device), list(model.parameters()))
    assert {x.device.type for x in (*results, *gradients)} == {device}
    return [(x.shape, x.stride(), x.dtype) for x in (*results, *gradients)]


def test_meta_and_fake_tensors(device):
    want = described(Model(), "cpu")
    assert described(Model("meta"), "meta") == want
    with FakeTensorMode():
        assert described(Model(device), device) == want


def test_a_gpu_call_that_reads_the_host_is_kept_out_of_cuda_graphs():
    def is_unsafe(scale_device):
        with FakeTensorMode():
            a, scale = torch.empty(8, 8, device="cuda"), torch.empty((), device=scale_device)
            graph = make_fx(lambda a, scale: evtc.gemm(a, a, torch.mul, scale))(a, scale).graph
        return [torch.Tag.cudagraph_unsafe in node.target.tags for node in graph.nodes if "evtc" in str(node.target)]

    assert (is_unsafe("cpu"), is_unsafe("cuda")) == ([True], [False])


def test_the_ops_keep_their_schemas_and_agree_with_their_fakes():
    def fn(x, gate, up, residual, scale):
        y = evtc.linear(x, (gate, up), lambda y: evtc.epilogues.swiglu(y) * scale + residual)
        return torch.autograd.grad(y, (x, gate, up, residual, scale), y.detach())

    args = [leaf(*shape, device="cpu") for shape in ((8, 9), (6, 8), (6, 8), (9, 6), (6,))]
    args[0] = args[0].detach().mT.requires_grad_()
    traced, checked = make_fx(fn)(*args), []

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "evtc" in str(target):
                checked.append(torch.library.opcheck(target, args, test_utils=("test_schema", "test_faketensor")))
            return super().call_function(target, args, kwargs)

    assert_close(Checker(traced).run(*(x.detach() for x in args)), fn(*args))
    assert len(checked) == 2


def test_a_subclass_with_its_own_meaning_is_refused():
    class Tagged(torch.Tensor):
        pass

    class Packed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    a = torch.randn(4, 4)
    assert_close(evtc.gemm(a, a.as_subclass(Tagged)), a @ a)
    for call in (evtc.gemm, torch.compile(lambda *args: evtc.gemm(*args), backend="eager")):
        for args in ((a, a.as_subclass(Packed)), (a, a, torch.add, a.as_subclass(Packed))):
            with pytest.raises(evtc.OperandError, match="is a Packed"):
                call(*args)
