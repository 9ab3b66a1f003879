import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from evtc.pytorch import backend as module
from evtc.pytorch import ops
from evtc.pytorch.backend import backend
from tests.pytorch.backend import common
from tests.pytorch.backend.common import FORCE, Around, Block, QuickInductor, assert_like_eager, counts, mlp, rows

pytestmark = pytest.mark.usefixtures("quick")


def test_on_the_cpu_it_is_plain_inductor(reports):
    assert_like_eager(model := Around(mlp), rows(), compiled=torch.compile(model, backend=backend))
    (report,) = reports()
    assert report.startswith("fused 0 of 2") and report.count("no tuned kernel for this cpu device") == 2
    assert "in mlp" in report or "linear.py" in report


def test_mode_and_options_are_inductors(monkeypatch):
    configs = []
    monkeypatch.setattr(QuickInductor, "__call__", lambda self, graph, inputs: configs.append(self.config) or graph)
    options = {"evtc.force": True, "epilogue_fusion": False}
    torch.compile(Around(mlp), backend=backend, mode="reduce-overhead")(rows())
    torch.compile(Around(mlp), backend=backend, options=options)(rows())
    assert configs == [{"triton.cudagraphs": True}, {"epilogue_fusion": False}] and len(options) == 2
    with pytest.raises(Exception, match=r"Unexpected optimization option evtc\.farce"):
        torch.compile(Around(mlp), backend=backend, options={"evtc.farce": True})(rows())


def test_a_graph_that_fails_with_calls_in_it_is_left_to_inductor(monkeypatch, caplog):
    monkeypatch.setattr(ops, "_opened", lambda *args: 1 / 0)
    model = Around(lambda first, second, x: checkpoint(mlp, first, second, x, use_reentrant=False) @ first.weight.T)
    assert_like_eager(model, rows(), dynamic=True)
    assert "left to Inductor" in caplog.text and "ZeroDivisionError" in caplog.text
    caplog.clear()


def test_a_region_that_cannot_be_built_is_left(monkeypatch, reports):
    monkeypatch.setattr("evtc.compiler.scheduler.lower", lambda *args: 1 / 0)
    assert_like_eager(Around(lambda first, second, x: first(x).erfc() * 0.37), rows())
    assert counts(reports) == (0, 1) and "ZeroDivisionError" in reports()[0]


def test_like_layers_share_a_program(device, reports):
    before = module._draft.cache_info().misses
    layers = nn.Sequential(*(Around(lambda *args: (mlp(*args) * 0.31).cumsum(1)) for _ in range(4)))
    with torch.no_grad():
        assert_like_eager(layers.to(device), rows(device=device))
    assert reports() == ["fused 8 of 8 products, in 4 regions"] and module._draft.cache_info().misses == before + 1


def test_dynamic_sizes_compile_once(device, reports):
    compiled = torch.compile(model := Block().to(device), dynamic=True, fullgraph=True, **FORCE)
    assert_like_eager(model, rows(device=device), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(model, rows(2, 9, device=device), compiled=compiled)
    assert set(reports()) == {"fused 5 of 5 products, in 2 regions"}


def test_a_float_that_changes_is_an_input(device, reports):
    layer, x = nn.Linear(12, 20).to(device), rows(device=device)
    compiled = torch.compile(scaled := lambda x, scale: (layer(x) * scale).tanh(), **FORCE)
    for step, scale in enumerate([0.5, 0.7, 0.9, 1.1]):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_close(compiled(x, scale), scaled(x, scale))
    assert counts(reports)[1] == 0


def test_no_size_or_number_is_fixed_for_an_ops_sake(device, reports):
    def function(x, index, beta):
        y = torch.addmm(layer.bias, x, layer.weight.T).tanh()
        return y.gather(0, index), torch.addmm(y, x, layer.weight.T).pow(beta)

    layer, compiled = nn.Linear(12, 20).to(device), torch.compile(function, dynamic=True, **FORCE)
    for step, (length, beta) in enumerate([(7, 2.0), (23, 2.0), (9, 3.0)]):
        args = rows(length, device=device), torch.randint(length, (length, 20), device=device), beta
        with torch.compiler.set_stance("fail_on_recompile" if step == 1 else "default"):
            assert_close(compiled(*args), function(*args))
    assert counts(reports)[1] == 0


def test_a_graph_break(device, reports):
    def broken(first, second, x):
        h = first(x).relu()
        torch._dynamo.graph_break()
        return second(h).tanh()

    assert_like_eager(Around(broken).to(device), rows(device=device))
    assert counts(reports) == (2, 0)


def test_results_alias_as_eagers_do(device, reports):
    def views(first, second, x):
        h = first(x).tanh()
        return h, h[..., 2:7], h.transpose(0, 1), x.view(-1), h + 0

    x = rows(device=device)
    with torch.no_grad():
        h, part, turned, flat, other = torch.compile(Around(views).to(device), **FORCE)(x)
    assert part.data_ptr() == h[..., 2:].data_ptr() and turned.data_ptr() == h.data_ptr() != other.data_ptr()
    assert flat.data_ptr() == x.data_ptr() and counts(reports) == (1, 0)


def test_an_argument_that_is_changed_in_place(device, reports):
    def updating(first, second, x):
        h = first(x).tanh()
        x.data.add_(1)
        return second(h).relu_() + x

    with torch.no_grad():
        assert_like_eager(Around(updating).to(device), rows(device=device))
    assert counts(reports) == (1, 1) and "changed in place" in reports()[0]


def test_a_hook_sees_the_whole_gradient(device, reports):
    def hooked(first, second, x):
        h = first(x)
        y = second(h.tanh())
        h.register_hook(lambda g: g * 2)
        return y

    assert_like_eager(Around(hooked).to(device), rows(device=device))
    # An older Dynamo breaks the graph at the hook, which then sees an output.
    assert counts(reports) == ((2, 0) if torch.__version__ < "2.13" else (0, 2))


def test_a_subclass_is_left(reports):
    from torch.testing._internal.two_tensor import TwoTensor

    model, a, b = Around(mlp), torch.randn(5, 12), torch.randn(5, 12)
    with torch.no_grad():
        got = torch.compile(model, fullgraph=True, **FORCE)(TwoTensor(a, b))
        assert_close([got.a, got.b], [model(a), model(b)])
    assert counts(reports) == (0, 2) and "TwoTensor" in reports()[0]


def test_autocast_within_the_graph(device, reports):
    def mixed(first, second, x):
        with torch.autocast(device, torch.bfloat16):
            h = F.gelu(first(x))
        return h, second(h.to(x.dtype)).tanh()

    assert_like_eager(Around(mixed).to(device), rows(device=device), tolerance=2e-2)
    assert counts(reports) == (2, 0)


def dropped(first, second, x):
    return F.dropout(F.dropout(first(x), 0.5) @ torch.eye(20, device=x.device), 0.25)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_backward_has_the_forwards_dropout(is_checkpointed, device, reports):
    model = Around(functools.partial(checkpoint, dropped, use_reentrant=False) if is_checkpointed else dropped)
    compiled, x = torch.compile(model.to(device), fullgraph=True, **FORCE), rows(9, 31, device=device)
    y, again = compiled(x), compiled(x)
    y.sum().backward()
    assert_close(model.first.bias.grad, (y != 0).sum((0, 1)) / 0.375)
    assert 0.33 < (y != 0).float().mean() < 0.42 and not torch.equal(y, again) and counts(reports) == (2, 0)


def test_a_checkpoint_does_not_repeat_the_last_product(device, reports, monkeypatch):
    model = Around(functools.partial(checkpoint, mlp, use_reentrant=False)).to(device)
    savers, saver = [], ops._saver
    monkeypatch.setattr(ops, "_saver", lambda *args: savers.append(saver(*args)) or savers[-1])
    assert_like_eager(model, rows(device=device), fullgraph=True)
    assert counts(reports) == (2, 0) and [each.graph.count("matmul") for each in savers] == [1]


def test_a_checkpointed_block(device, reports):
    model = Around(lambda first, second, x: checkpoint(first, x, use_reentrant=False))
    model.first = Block()
    assert_like_eager(model.to(device), rows(device=device), fullgraph=True)
    assert counts(reports) == (5, 0)


def test_a_policy_that_saves_products_is_honoured(reports):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model = Around(lambda *args: checkpoint(mlp, *args, use_reentrant=False, context_fn=policy))
    y = torch.compile(model, fullgraph=True, **FORCE)(rows())
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 4 * (2 * 15 * 12 * 20) and "a checkpoint has a policy" in reports()[0]


def test_inductors_own_random_numbers_can_be_asked_for(device, reports):
    model, x = Around(dropped).to(device), rows(device=device)
    compiled = torch.compile(model, backend=backend, options={"evtc.force": True, "fallback_random": True})
    got, want = (torch.manual_seed(0) and each(x) for each in (compiled, model))
    assert_close(got, want)
    assert counts(reports) == (2, 0)


def seeded(call, *args):
    torch.manual_seed(0)
    return call(*args)


# Each one's function, and the regions that its two products are in.
DRAWS = {
    "two dropouts": (dropped, 1),
    "before a product": (lambda first, second, x: second(first(torch.dropout(x, 0.25, True)).view(-1, 20)), 1),
    "of joined sizes": (lambda first, second, x: second(F.dropout(first(x.flatten(0, 1)), p=0.3)), 1),
    "beside a region": (lambda first, second, x: (F.dropout(first(x)), F.dropout(x), F.dropout(first(x * 2))), 1),
    "transposed": (lambda first, second, x: F.dropout(first(x).mT).mT @ second.weight.T, 2),
    "in place": (lambda first, second, x: second(F.dropout(first(x).sin(), inplace=True).cos()), 2),
    "changed later": (lambda first, second, x: second(F.dropout(first(x)).cumsum_(0).sin()), 2),
    "of what is changed": (lambda first, second, x: second(F.dropout(first(x).sin().cumsum_(0)).sin()), 2),
    "in a row": (lambda first, second, x: second(F.dropout(F.dropout(first(x).cumsum(0))).cumsum(0)), 2),
    "noise": (lambda first, second, x: second((y := first(x)) + torch.rand_like(y)), 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_those_of_the_default_backend(name, dynamic, device, reports):
    function, regions = DRAWS[name]
    model, x = Around(function).to(device), rows(device=device)
    ours, theirs = (torch.compile(model, dynamic=dynamic, **options) for options in (FORCE, {"backend": "aot_eager"}))
    assert_close(*(seeded(common.step, model, each, x) for each in (ours, theirs)))
    assert reports()[-1].startswith(f"fused 2 of 2 products, in {regions} region")


def test_a_dropout_that_is_left_is_as_it_was(monkeypatch, reports):
    graphs, traced = [], QuickInductor.__call__
    monkeypatch.setattr(module, "_draft", lambda *args: None)
    monkeypatch.setattr(QuickInductor, "__call__", lambda *args: graphs.append(args[1].code) or traced(*args))
    for options in FORCE, {"backend": backend}:
        torch.compile(Around(lambda first, second, x: F.dropout(first(x), 0.5, True).sin()), **options)(rows())
    assert graphs[0] == graphs[1] and "gain too little" in reports()[0]
