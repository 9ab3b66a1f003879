"""The custom ops that traced programs hold. They serve every kind of call: see `routine`.

`evtc::call` and `evtc::call_out` are what torch.export stores. They are composite: once it is known which gradients
are wanted, they draw the seeds and become the opaque `forward`, with its `backward`, or `write`. Those three have twins
named `*_host` for a GPU call that reads a number from a CPU tensor, which a CUDA graph would freeze.

`numbers` is JSON, with an object for each function. A value of "int" or "float" stands for the next of `ints` or of
`floats`, which are 0-dim CPU tensors.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evtc import private
from evtc.errors import OperandError
from evtc.ir.symbols import example
from evtc.plans.outputs import check_outputs, out_name
from evtc.plans.runner import draw_seed
from evtc.torch_ops.autograd import plain_gradients
from evtc.torch_ops.routine import Inputs, Recipe, load

Tensors = Sequence[Tensor]
Ints = Sequence[int]
Layout = tuple[torch.dtype, int, bool]  # a tensor's dtype and rank, and whether it is column-major

_library = torch.library.Library("evtc", "DEF")
_CALL = "str program, str numbers, Tensor[] tensors, Tensor[] floats, SymInt[] ints"
_parsed = functools.lru_cache(maxsize=4096)(json.loads)


def _call(program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints) -> list[Tensor]:
    routine = load(program)
    routine.check(tensors)
    recipe = _recipe_for(program, tensors) if torch.is_grad_enabled() else ""
    seeds = [draw_seed(tensors[0].device) for _ in range(routine.seeds)]
    outputs = _op("forward", tensors, floats)(program, numbers, tensors, floats, ints, seeds, recipe)
    return outputs[: routine.results]


def _call_out(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, outs: Tensors, given: Sequence[bool]
) -> list[Tensor]:
    """`given` says which outputs `outs` are for. The others are allocated, and returned."""
    routine, device, rest = load(program), tensors[0].device, iter(outs)
    routine.check(tensors)
    specs, chosen = routine.outputs(tensors, None), [next(rest) if is_given else None for is_given in given]
    check_outputs(chosen, specs, device)
    if torch.is_grad_enabled():
        _refuse_gradients(program, tensors, chosen)
    filled = [
        torch.empty(spec.shape, dtype=spec.dtype, device=device) if out is None else out
        for out, spec in zip(chosen, specs, strict=True)
    ]
    seeds = [draw_seed(device) for _ in range(routine.seeds)]
    with torch.no_grad():
        _op("write", tensors, floats)(program, numbers, tensors, floats, ints, seeds, filled)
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
    reads_host = tensors[0].is_cuda and (len(floats) > 0 or not all(tensor.is_cuda for tensor in tensors))
    return getattr(torch.ops.evtc, f"{name}_host" if reads_host else name).default


# A recipe is text too: the kind's `Recipe`, and each tensor's layout.


def _recipe_for(program: str, tensors: Tensors) -> str:
    """Empty if no tensor would get a gradient."""
    requires_grad = tuple(x.requires_grad for x in tensors)
    if not any(requires_grad):
        return ""
    layouts = tuple((x.dtype, x.dim(), _is_column_major(x)) for x in tensors)
    return _plan(program, layouts, tuple(map(example, _sizes(tensors))), requires_grad)


@functools.lru_cache(maxsize=1024)
def _plan(program: str, layouts: tuple[Layout, ...], sizes: tuple[int, ...], requires_grad: tuple[bool, ...]) -> str:
    with private.no_dispatch_modes():
        recipe = load(program).plan(_allocate(layouts, sizes, "meta"), requires_grad)
    named = [(str(dtype).removeprefix("torch."), *rest) for dtype, *rest in layouts]
    return "" if recipe is None else json.dumps([recipe, named])


@functools.lru_cache(maxsize=1024)
def _recipe(text: str) -> tuple[Recipe, tuple[Layout, ...]]:
    recipe, layouts = json.loads(text)
    return Recipe(*recipe), tuple((getattr(torch, dtype), rank, order) for dtype, rank, order in layouts)


def _details(recipe: str) -> Any:
    return _recipe(recipe)[0].details if recipe else None


@functools.lru_cache(maxsize=1024)
def _examples(recipe: str, sizes: tuple[int, ...]) -> list[Tensor]:
    with private.no_dispatch_modes():
        return _allocate(_recipe(recipe)[1], sizes, "meta")


def _sizes(tensors: Tensors) -> list[int]:
    return [size for tensor in tensors for size in tensor.shape]


def _is_column_major(x: Tensor) -> bool:
    return [example(stride) == 1 for stride in x.stride()[-2:]] == [True, False]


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


def _inputs(numbers: str, tensors: Sequence[Any], floats: Tensors, ints: Ints, seeds: Tensors) -> Inputs:
    values = _parsed(numbers)
    if floats or ints:
        rest: dict[Any, Any] = {"float": (tensor.item() for tensor in floats), "int": iter(ints)}
        values = [{name: next(rest[v]) if v in rest else v for name, v in each.items()} for each in values]
    return Inputs(tensors, values, seeds)


def _forward(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, seeds: Tensors, recipe: str
) -> list[Tensor]:
    with private.no_autocast():
        return load(program).forward(_inputs(numbers, tensors, floats, ints, seeds), _details(recipe))


def _fake_forward(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, seeds: Tensors, recipe: str
) -> list[Tensor]:
    return [tensors[0].new_empty(x.shape, dtype=x.dtype) for x in load(program).outputs(tensors, _details(recipe))]


def _write(
    program: str, numbers: str, tensors: Tensors, floats: Tensors, ints: Ints, seeds: Tensors, outs: Tensors
) -> None:
    with private.no_autocast():
        load(program).write(_inputs(numbers, tensors, floats, ints, seeds), outs)


def _backward(
    program: str,
    numbers: str,
    saved: Tensors,
    floats: Tensors,
    ints: Ints,
    seeds: Tensors,
    recipe: str,
    gradients: Tensors,
    given: Ints,
    wanted: Ints,
    sizes: Ints,
) -> list[Tensor]:
    """The gradients of the tensors at `wanted`, from those of the outputs at `given`."""
    routine, (plan, layouts), examples = load(program), _recipe(recipe), _examples(recipe, tuple(sizes))
    kept, count = dict(zip(plan.saved, saved, strict=True)), len(layouts)
    pool = [kept.get(position) for position in range(max([count - 1, *kept]) + 1)]
    inputs = _inputs(numbers, pool[:count], floats, ints, seeds)
    each = list(map(dict(zip(given, gradients, strict=True)).get, range(routine.results)))
    with private.no_autocast(), torch.no_grad():
        found = routine.backward(examples, inputs, pool[count:], each, plan.details)
        taken = {x.untyped_storage().data_ptr() for x in (*saved, *gradients)}
        return [_as_promised(found[i], examples[i], gradients[0].device, taken) for i in wanted]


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
    recipe, gradients, _, wanted, sizes = args[-5:]
    return _allocate(_recipe(recipe)[1], sizes, gradients[0].device, wanted)


def _record(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    ctx.program, ctx.numbers, tensors, floats, ctx.ints, seeds, recipe = inputs
    # A decomposed program holds the forward of inference, which saves nothing, so its backward runs another first.
    ctx.recipe = recipe or _recipe_for(ctx.program, tensors)
    ctx.rerun = None if ctx.recipe == recipe else _op("forward", tensors, floats)
    plan = _recipe(ctx.recipe)[0] if ctx.recipe else Recipe((), (), (), None)
    ctx.sizes, ctx.backward = _sizes(tensors), _op("backward", tensors, floats)
    ctx.lists = len(tensors), len(floats), len(seeds)
    # A leaf keeps its gradient, so none may just pass through to it.
    ctx.leaves = {*_parsed(ctx.program).get("leaves", ()), *(i for i, x in enumerate(tensors) if x.is_leaf)}
    pool = [*tensors, *output]
    ctx.save_for_backward(*floats, *seeds, *(tensors if ctx.rerun else (pool[i] for i in plan.saved)))
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(x for i, x in enumerate(output) if i not in plan.active))


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        plain_gradients(gradients)  # which refuses a gradient of a gradient
    plan, (count, floats, seeds), saved = _recipe(ctx.recipe)[0], ctx.lists, list(ctx.saved_tensors)
    given: dict[int, Any] = {i: gradients[i] for i in plan.active if gradients[i] is not None}
    found: list[Tensor | None] = [None] * count
    if given:
        with private.no_dispatch_modes():
            examples = _examples(ctx.recipe, tuple(map(example, ctx.sizes)))
            passed = load(ctx.program).passed(examples, list(given), plan.details)
            reached = load(ctx.program).reached(examples, list(given), plan.details)
        passed = {position: output for position, output in passed.items() if position not in ctx.leaves}
        for position, output in passed.items():
            found[position] = given[output]
        wanted = [i for i, needed in enumerate(plan.needs) if needed and reached[i] and i not in passed]
        kept, rest = saved[floats + seeds :], (saved[:floats], ctx.ints, saved[floats:][:seeds], ctx.recipe)
        if ctx.rerun and wanted:
            pool = [*kept, *ctx.rerun(ctx.program, ctx.numbers, kept, *rest)]
            kept = [pool[position] for position in plan.saved]
        call = ctx.program, ctx.numbers, kept, *rest
        results = ctx.backward(*call, [*given.values()], [*given], wanted, ctx.sizes) if wanted else ()
        for position, gradient in zip(wanted, results, strict=True):
            found[position] = gradient
    # To autograd an empty list is one of tensors, whatever the schema says.
    return None, None, found, [None] * floats, None if ctx.ints else [], [None] * seeds, None


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    for variant, tags in ((name, ()), (f"{name}_host", (torch.Tag.cudagraph_unsafe,))):
        _library.define(f"{variant}({_CALL}, Tensor[] seeds, {schema}", tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(variant, private.hidden_from_dynamo(real), "CompositeExplicitAutograd")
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
    "str recipe, Tensor[] gradients, int[] given, int[] wanted, SymInt[] sizes) -> Tensor[]",
    _backward,
    _fake_backward,
)
