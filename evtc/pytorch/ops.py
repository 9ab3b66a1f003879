"""The custom ops that traced programs hold. They serve every kind of call, which comes as text: see `serialized`.

`evtc::call` and `evtc::call_out` are what torch.export stores. They are composite: once it is known which gradients
are wanted, they draw the seed and become the opaque `forward`, with its `backward`, or `write`. Those three have twins
named `*_host` for a GPU call that reads a number from a CPU tensor, which a CUDA graph would freeze.
Meta and fake tensors compile no kernel. An eager call uses none of these ops.

`numbers` is JSON, with an object for each function. A value of "int" or "float" stands for the next of `ints` or of
`floats`, which are 0-dim CPU tensors.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.compiler.compiled import CompiledGraph, draw_seed
from evtc.compiler.outputs import check_outputs, find_aliases, out_name
from evtc.compiler.training import Backwards, Training, is_column_major, needed_gradients
from evtc.errors import OperandError
from evtc.frontend.composer import number_name
from evtc.ir.labels import dtype_label
from evtc.ir.symbols import example, is_open
from evtc.pytorch.autograd import plain_gradients
from evtc.pytorch.migrations import upgraded
from evtc.pytorch.serialized import check, load

Tensors = Sequence[Tensor]
Ints = Sequence[int]
Layout = tuple[torch.dtype, int, bool]  # a tensor's dtype and rank, and whether it is column-major

_library = torch.library.Library("evtc", "DEF")
_CALL = "str program, str numbers, Tensor[] tensors, Tensor[] floats, SymInt[] ints"
_parsed = functools.lru_cache(maxsize=4096)(json.loads)


def _opened(program: str, numbers: str, tensors: Tensors) -> tuple[str, CompiledGraph]:
    program = upgraded(program, numbers, tensors)
    check(compiled := load(program), tensors)
    return program, compiled


def _seeds(compiled: CompiledGraph, tensors: Tensors) -> list[Tensor]:
    return [] if compiled.graph.seed is None else [draw_seed(_device(tensors))]


def _device(tensors: Tensors) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), tensors[0].device)


def _call(program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints) -> list[Tensor]:
    program, compiled = _opened(program, numbers, tensors)
    saves = torch.is_grad_enabled() and not _parsed(program).get("reruns")
    recipe = _recipe_for(program, tensors) if saves else ""
    outputs = _op("forward", tensors, floats)(
        program, numbers, tensors, floats, ints, _seeds(compiled, tensors), recipe
    )
    return outputs[: len(compiled.graph.outputs)]


def _call_out(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, outs: Tensors, given: Sequence[bool]
) -> list[Tensor]:
    """`given` says which outputs `outs` are for. The others are allocated, and returned."""
    (program, compiled), device, rest = _opened(program, numbers, tensors), _device(tensors), iter(outs)
    specs, chosen = compiled.specs(tensors), [next(rest) if is_given else None for is_given in given]
    check_outputs(chosen, specs, device)
    if torch.is_grad_enabled():
        _refuse_gradients(program, tensors, chosen)
    filled = [
        torch.empty(spec.shape, dtype=spec.dtype, device=device) if out is None else out
        for out, spec in zip(chosen, specs, strict=True)
    ]
    with torch.no_grad():
        _op("write", tensors, floats)(program, numbers, tensors, floats, ints, _seeds(compiled, tensors), filled)
    return [out for out, is_given in zip(filled, given, strict=True) if not is_given]


def _refuse_gradients(program: str, tensors: Tensors, outs: Sequence[Tensor | None]) -> None:
    names = [f"`{out_name(i, len(outs))}`" for i, out in enumerate(outs) if out is not None and out.requires_grad]
    names += ["an input"] * bool(_recipe_for(program, tensors))
    if names:
        raise OperandError(
            f"{names[0]} requires a gradient, and autograd cannot follow a write to `out`",
            advice="Call under torch.no_grad(), or leave `out` out.",
        )


def _op(name: str, tensors: Tensors, floats: Tensors) -> Any:
    reads_host = any(x.is_cuda for x in tensors) and (len(floats) > 0 or not all(tensor.is_cuda for tensor in tensors))
    return getattr(torch.ops.evtc, f"{name}_host" if reads_host else name).default


# A recipe is text too: a `Training`, and each tensor's layout.


def _recipe_for(program: str, tensors: Tensors) -> str:
    """Empty if no tensor would get a gradient."""
    requires_grad, sizes = tuple(x.requires_grad for x in tensors), tuple(_sizes(tensors))
    if not any(requires_grad):
        return ""
    layouts = tuple((x.dtype, x.dim(), is_column_major(x)) for x in tensors)
    # Open sizes are not looked up: a rewrite that depends on one must guard it, in each program that is traced.
    return (_plan.__wrapped__ if is_open(sizes) else _plan)(program, layouts, sizes, requires_grad)


@functools.lru_cache(maxsize=1024)
def _plan(program: str, layouts: tuple[Layout, ...], sizes: tuple[int, ...], requires_grad: tuple[bool, ...]) -> str:
    compiled, rest = load(program), iter(sizes)
    if not any(needs := needed_gradients(compiled.graph, requires_grad)):
        return ""
    specs = [SimpleNamespace(shape=[next(rest) for _ in range(rank)]) for _, rank, _ in layouts]
    with private.no_dispatch_modes():
        training = Training.plan(compiled, specs, needs)
    return json.dumps([training.dump(), [(dtype_label(dtype), *others) for dtype, *others in layouts]])


@functools.lru_cache(maxsize=1024)
def _recipe(program: str, text: str) -> tuple[Training, tuple[Layout, ...]]:
    training, layouts = json.loads(text)
    return Training.load(training, load(program)), tuple((getattr(torch, dtype), *rest) for dtype, *rest in layouts)


def _forward_of(program: str, recipe: str) -> CompiledGraph:
    return _recipe(program, recipe)[0].forward if recipe else load(program)


@functools.lru_cache(maxsize=1024)
def _backwards(program: str, recipe: str, sizes: tuple[int, ...]) -> tuple[Backwards, list[Tensor]]:
    """With a meta tensor like each of the call's."""
    training, layouts = _recipe(program, recipe)
    with private.no_dispatch_modes():
        examples = _allocate(layouts, sizes, "meta")
        return Backwards(training, examples, may_join=False), examples


def _sizes(tensors: Tensors) -> list[int]:
    return [size for tensor in tensors for size in tensor.shape]


def _allocate(layouts: Sequence[Layout], sizes: Ints, device: Any, only: Ints | None = None) -> list[Tensor]:
    tensors, rest = [], iter(sizes)
    for position, (dtype, rank, column_major) in enumerate(layouts):
        shape = [next(rest) for _ in range(rank)]
        if only is None or position in only:
            shape = [*shape[:-2], shape[-1], shape[-2]] if column_major else shape
            tensor = torch.empty(shape, dtype=dtype, device=device)
            tensors.append(tensor.mT if column_major else tensor)
    return tensors


# The opaque ops.


def _numbers(text: str, floats: Tensors, ints: Ints) -> dict[str, Any]:
    if not floats and not ints:
        return _named(text)
    rest: dict[Any, Any] = {"float": (tensor.item() for tensor in floats), "int": iter(ints)}
    return {name: next(rest[value]) if value in rest else value for name, value in _named(text).items()}


@functools.lru_cache(maxsize=4096)
def _named(text: str) -> dict[str, Any]:
    return {number_name(name, i): value for i, each in enumerate(json.loads(text)) for name, value in each.items()}


def _forward(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, seeds: Tensors, recipe: str
) -> list[Tensor]:
    return _forward_of(upgraded(program, numbers, tensors), recipe)(
        [*tensors, *seeds[:1]], _numbers(numbers, floats, ints)
    )


def _fake_forward(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, seeds: Tensors, recipe: str
) -> list[Tensor]:
    specs = _forward_of(upgraded(program, numbers, tensors), recipe).specs(tensors)
    return [torch.empty(x.shape, dtype=x.dtype, device=_device(tensors)) for x in specs]


def _write(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, seeds: Tensors, outs: Tensors
) -> None:
    compiled, given = (
        load(upgraded(program, numbers, tensors)),
        ([*tensors, *seeds[:1]], _numbers(numbers, floats, ints)),
    )
    try:
        find_aliases(tensors, compiled.names, compiled.operands, outs)
    except OperandError:  # Inductor drops a clone that it finds needless, and so can make an overlap
        for out, result in zip(outs, compiled(*given), strict=True):
            out.copy_(result)
    else:
        compiled(*given, outs)


def _backward(
    program: str,
    numbers: str,
    saved: list[Tensor],
    floats: Tensors,
    ints: Ints,
    seeds: Tensors,
    recipe: str,
    reruns: bool,
    gradients: Tensors,
    given: Ints,
    wanted: Ints,
    sizes: Ints,
) -> list[Tensor]:
    """The gradients of the tensors at `wanted`, from those of the outputs at `given`. A seed is among the `saved`.

    If it `reruns`, those are the forward's inputs. It empties the list, so that each can be freed once it has served.
    """
    backwards, examples = _backwards(program, recipe, tuple(sizes))
    each = list(map(dict(zip(given, gradients, strict=True)).get, range(backwards.training.results)))
    with torch.no_grad():
        named = _numbers(numbers, floats, ints)
        found = backwards(_rerun(program, recipe, saved, named) if reruns else saved, named, each)
        taken = {x.untyped_storage().data_ptr() for x in gradients}
        return [_as_promised(found[i], examples[i], gradients[0].device, taken) for i in wanted]


def _rerun(program: str, recipe: str, tensors: Tensors, numbers: dict[str, Any]) -> list[Tensor]:
    """What a forward would have saved."""
    saved, saver = _recipe(program, recipe)[0].saved, _saver(program, recipe)
    made = saver([*tensors], numbers) if saver.graph.outputs else []
    return [*(tensors[position] for position in saved if position < len(tensors)), *made]


@functools.lru_cache(maxsize=1024)
def _saver(program: str, recipe: str) -> CompiledGraph:
    """A forward with only the outputs that are saved, which seldom need its last product."""
    training = _recipe(program, recipe)[0]
    graph, count = training.forward.graph, len(training.graph.tensors)
    outputs = tuple(graph.outputs[position - count] for position in training.saved if position >= count)
    return CompiledGraph(replace(graph, outputs=outputs, output_names=()), training.settings, is_rewritten=True)


def _as_promised(gradient: Tensor | None, like: Tensor, device: torch.device, taken: set[int]) -> Tensor:
    """An op's result has the strides that its fake gave, and shares memory with nothing."""
    if gradient is None:
        return torch.zeros_like(like, device=device)
    address = gradient.untyped_storage().data_ptr()
    if address in taken or gradient.storage_offset() or gradient.stride() != like.stride():
        return torch.empty_like(like, device=device).copy_(gradient)
    taken.add(address)
    return gradient


def _fake_backward(*args: Any) -> list[Tensor]:
    recipe, _, gradients, _, wanted, sizes = args[-6:]
    return _allocate(_recipe(args[0], recipe)[1], sizes, gradients[0].device, wanted)


def _record(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    program, ctx.numbers, tensors, floats, ctx.ints, seeds, recipe = inputs
    ctx.program = upgraded(program, ctx.numbers, tensors)
    # The forward of inference saves nothing. A decomposed program holds it, as does a call that reruns.
    ctx.recipe = recipe or _recipe_for(ctx.program, tensors)
    ctx.reruns = ctx.recipe != recipe
    training = _recipe(ctx.program, ctx.recipe)[0] if ctx.recipe else None
    ctx.sizes, ctx.backward = _sizes(tensors), _op("backward", tensors, floats)
    ctx.lists = len(tensors), len(floats), len(seeds)
    # A leaf keeps its gradient, so none may just pass through to it.
    ctx.leaves = {*_parsed(ctx.program)["leaves"], *(i for i, x in enumerate(tensors) if x.is_leaf)}
    pool = [*tensors, *seeds[:1], *output]
    kept = [*tensors, *seeds[:1]] if ctx.reruns or not training else [pool[position] for position in training.saved]
    ctx.save_for_backward(*floats, *kept)
    ctx.set_materialize_grads(False)
    active = training.differentiable if training else ()
    ctx.mark_non_differentiable(*(x for i, x in enumerate(output) if i not in active))


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        plain_gradients(gradients)  # which refuses a gradient of a gradient
    (count, floats, seeds), saved = ctx.lists, list(ctx.saved_tensors)
    backwards = _backwards(ctx.program, ctx.recipe, tuple(map(example, ctx.sizes)))[0]
    given: dict[int, Any] = {i: gradients[i] for i in backwards.training.differentiable if gradients[i] is not None}
    found: list[Tensor | None] = [None] * count
    with private.no_dispatch_modes():
        backward = backwards.given(tuple(given))
    passed = {position: given[output] for position, output in backward.passed.items() if position not in ctx.leaves}
    if wanted := [position for position in backward.targets if position not in passed]:
        # The last int is never read. Without it, two calls' equal gradients would be merged, and share their memory.
        kept, numbers = saved[floats:], (saved[:floats], [*ctx.ints, private.traced_nodes()])
        call: tuple[Any, ...] = ctx.program, ctx.numbers, kept, *numbers, [], ctx.recipe, ctx.reruns
        passed.update(zip(wanted, ctx.backward(*call, [*given.values()], [*given], wanted, ctx.sizes), strict=True))
    for position, gradient in passed.items():
        found[position] = gradient
    # To autograd an empty list is one of tensors, whatever the schema says.
    return None, None, found, [None] * floats, None if ctx.ints else [], [None] * seeds, None


DIRECT: dict[str, Callable[..., Any]] = {}  # by the op's name, for Inductor's code to call without the dispatcher


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    for variant, tags in ((name, ()), (f"{name}_host", (torch.Tag.cudagraph_unsafe,))):
        _library.define(f"{variant}({_CALL}, Tensor[] seeds, {schema}", tags=(torch.Tag.pt2_compliant_tag, *tags))
        DIRECT[variant] = private.hidden_from_dynamo(real)
        _library.impl(variant, DIRECT[variant], "CompositeExplicitAutograd")
        torch.library.register_fake(f"evtc::{variant}", fake, lib=_library)
        if name == "forward":
            torch.library.register_autograd(f"evtc::{variant}", _differentiate, setup_context=_record, lib=_library)


_library.define(f"call({_CALL}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_library.impl("call", private.hidden_from_dynamo(_call), "CompositeImplicitAutograd")
_library.define(f"call_out({_CALL}, Tensor(a!)[] outs, bool[] given) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_library.impl("call_out", private.hidden_from_dynamo(_call_out), "CompositeImplicitAutograd")
_define("forward", "str recipe) -> Tensor[]", _forward, _fake_forward)
_define("write", "Tensor(a!)[] outs) -> ()", _write, lambda *args: None)
_define(
    "backward",
    "str recipe, bool reruns, Tensor[] gradients, int[] given, int[] wanted, SymInt[] sizes) -> Tensor[]",
    _backward,
    _fake_backward,
)
