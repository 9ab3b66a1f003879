"""Every private API of PyTorch that evtc uses. No other module names one, so a new PyTorch is met here.

Those of the first part only save time or memory, and each has a public stand-in. Most are PyTorch's own objects under
another name, so that a warm call pays for no wrapper.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree


def _optional(path: str, stand_in: Any = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return stand_in


# For speed.

any_autocast: Callable[[], bool] = _optional(
    "_C._is_any_autocast_enabled", lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
)
raw_stream: Callable[[int], int] = _optional(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
current_device: Callable[[], int] = _optional("_C._cuda_getDevice", torch.cuda.current_device)
is_deterministic: Callable[[], bool] = _optional(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
# On the current GPU, from a shape, strides and a dtype.
empty_cuda: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] = _optional(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
has_function_mode: Callable[[], bool] = _optional("_C._is_torch_function_mode_enabled", lambda: True)
is_jit_tracing: Callable[[], bool] = _optional("_C._is_tracing", lambda: False)
in_func_transform: Callable[[], bool] = _optional("_C._are_functorch_transforms_active", lambda: False)
# Negative outside forward-mode AD.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)
# Whether the running backward is one that fills every `.grad`, and so returns no gradient to its caller.
is_plain_backward: Callable[[], bool] = _optional("autograd._is_checkpoint_valid", lambda: False)
# Lets go of a context's saved tensors, unless the graph is retained.
release_saved: Callable[[Any], None] = _optional("_C._FunctionBase.maybe_clear_saved_tensors", lambda ctx: None)
# How many SMs the user wants matrix products to leave to other kernels, or None.
sm_carveout: Callable[[], int | None] = _optional("_C._get_sm_carveout_experimental", lambda: None)
# Keeps the GPU busy for so many cycles.
spin: Callable[[int], None] = _optional("cuda._sleep", lambda cycles: None)
_TensorGuards = _optional("_C._dynamo.guards.TensorGuards")


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's test, in C++, that its arguments have the signature of these, addresses aside. It keeps no tensor.

    It tells a lazily negated view from a plain one. It may fail for tensors that do match, as for one given twice.
    """
    if _TensorGuards is None:
        return lambda *given: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without its search for torch.func's tensors. Ask `in_func_transform` first."""
    if _optional("_C._are_functorch_transforms_active") is None:
        return function.apply
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Tensors.

check = torch._check
has_storage = torch._C._has_storage
is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
is_zero_tensor = Tensor._is_zerotensor
disabled_torch_function = torch._C._disabled_torch_function_impl
tree_flatten, tree_leaves, tree_map = _pytree.tree_flatten, _pytree.tree_leaves, _pytree.tree_map


def storage_id(tensor: Tensor) -> int:
    """It tells storages apart where they have no address."""
    return tensor.untyped_storage()._cdata


def version(tensor: Tensor) -> int:
    """How often it, or a view of it, was changed in place. A fake tensor starts at 0."""
    return tensor._version


def pending_type() -> Any:
    """The class of a collective's result, or None if there can be none yet."""
    return getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)


def waited(x: Any) -> Any:
    """A collective's result as a plain view of it, once it has arrived. Anything else is returned as it is.

    Its own `wait()` would leave autograd's graph, and have another version counter.
    """
    if type(x) is not pending_type():
        return x
    with _Waiting():
        return torch.ops.aten.alias.default(x)


class _Waiting(_python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_pytree.tree_map_only(pending_type(), lambda x: x.trigger_wait(), args), **kwargs or {})


# Modules and functions.

MODULE_STATE = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")  # its containers
COMPILED_MODULE = "_orig_mod"  # the child that `torch.compile` wraps
COMPILED_FUNCTION = "_torchdynamo_orig_callable"  # the attribute that holds the function that it wraps
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS)  # live dicts


def has_own_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Whether calling it would do no more than `F.linear`."""
    is_stock = type(layer).forward is torch.nn.Linear.forward and "forward" not in layer.__dict__
    return is_stock and not has_own_hooks(layer)


def is_compiled_module(module: torch.nn.Module) -> bool:
    return COMPILED_MODULE in module._modules


def is_autocast_on(manager: torch.autocast) -> bool:
    return manager._enabled


# The dispatcher.

count_dispatch_modes = torch._C._len_torch_dispatch_stack
hidden_from_dynamo = torch._disable_dynamo  # as `torch.compiler.disable`, but it imports Dynamo only when called
no_autocast = torch._C._DisableAutocast
no_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function = torch._C.DisableTorchFunction
op_names = torch._C._dispatch_get_all_op_names
_KEYS = torch._C._TorchDispatchModeKey


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """For code that Dynamo never traces. Hiding a mode from it would import it, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def writes_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def has_autocast_policy(op: str, device: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", f"Autocast{device.upper()}"))


def is_exporting() -> bool:
    """Whether ops are recorded above autograd, as by `torch.export`."""
    return torch._ops._get_dispatch_mode_pre_dispatch(_KEYS.PROXY) is not None


def has_tracing_mode() -> bool:
    return any(map(torch._C._get_dispatch_mode, (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)))


def traced_nodes() -> int:
    """How many there are so far in the graph that `make_fx` is tracing, or 0."""
    mode: Any = torch._C._get_dispatch_mode(_KEYS.PROXY)
    return len(mode.tracer.graph.nodes) if mode else 0


# Selective checkpointing, whose modes match each op of the second forward with one of the first, by counting.

_set_aside = threading.local()


def checkpoint_modes() -> list[Any]:
    """Outermost first."""
    if (module := sys.modules.get("torch.utils.checkpoint")) is None:
        return []
    kinds = module._CachingTorchDispatchMode, module._CachedTorchDispatchMode
    return [mode for mode in _python_dispatch._get_current_dispatch_mode_stack() if isinstance(mode, kinds)]


@contextlib.contextmanager
def outside_checkpointing() -> Iterator[None]:
    """Within, no policy sees an op. Other modes still do."""
    stack, before = _python_dispatch._get_current_dispatch_mode_stack(), getattr(_set_aside, "modes", ())
    _set_aside.modes = checkpoint_modes()
    _set_modes([mode for mode in stack if mode not in _set_aside.modes])
    try:
        yield
    finally:
        _set_aside.modes = before
        _set_modes(stack)


def _set_modes(modes: Sequence[Any]) -> None:
    for _ in range(count_dispatch_modes()):
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def checkpointed(x: Tensor) -> Tensor:
    """Within `outside_checkpointing`, the second forward gets the first one's `x`, whatever the policy is."""
    for mode in getattr(_set_aside, "modes", ()):
        policy, mode.policy_fn = getattr(mode, "policy_fn", None), lambda *args, **kwargs: True
        try:
            x = mode.__torch_dispatch__(torch.ops.aten.clone.default, (), (x,), {})
        finally:
            mode.policy_fn = policy
    return x


# Dynamo, which takes a second to import: each of these names is fetched from its module on first use.

_DYNAMO = {
    "torch._dynamo": "variables",
    "torch._dynamo.comptime": "comptime",
    "torch._dynamo.exc": "RestartAnalysis TorchDynamoException unimplemented",
    "torch._dynamo.guards": "GuardBuilder install_guard",
    "torch._dynamo.source": "AttrSource GetItemSource GlobalSource",
    "torch._dynamo.variables.base": "VariableTracker",
    "torch._dynamo.variables.functions": "FunctoolsPartialVariable",
    "torch._dynamo.variables.lists": "BaseListVariable",
    "torch._dynamo.variables.tensor": "SymNodeVariable",
}


def __getattr__(name: str) -> Any:
    for module, names in _DYNAMO.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def translator(context: Any) -> Any:
    """The frame that Dynamo is tracing, from the argument of a `comptime` function."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def function_source(method: Any) -> Any:
    """Where Dynamo read a bound method's function from, if it knows."""
    return method.im_func.source if hasattr(method, "im_func") else getattr(method, "source_fn", None)


# The backend of torch.compile.


def inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The default backend. It has `.reset()`, and `.get_compiler_config()` for all of its settings."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Within a backend, another graph can be compiled and run, with no part in the first one's guards.

    Its backward is compiled at once: a lazy one would write to the first one's metrics, which then raise.
    """
    eagerly = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with torch._guards.tracing(None), torch._guards.compile_context(None), eagerly:
        yield


def call_directly(op: str, module: str, function: str) -> None:
    """Has Inductor's code call an expression in a module's names, in place of an op that returns tensors.

    It first lets go of the graph's inputs that it needs no more, so that the function can free them as it goes. Only
    time and memory depend on this.
    """
    try:
        from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
        from torch._inductor.virtualized import V
    except ImportError:
        return

    def write(node: Any, line: Callable[[str], None]) -> None:
        graph, result = V.graph, node.get_name()
        if graph.cpp_wrapper or graph.fx_wrapper or node.codegen_kwargs():
            return graph.wrapper_code.generate_extern_kernel_alloc(node)
        line(f"{result} = {', '.join(node.codegen_args())}")
        for name in sorted(getattr(graph.scheduler.current_node, "last_usage", ())):
            if isinstance(graph.graph_inputs.get(name), torch._inductor.ir.TensorBox):
                line(f"{name} = None")
        return line(f"import {module}; {result} = {module}.{function}(*{result})")

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}.default"] = CustomCodegen(python=write)


class Symbols(dict[int, Any]):
    """An open size for each example that is asked for. Their guards are no program's."""

    def __missing__(self, example: int) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        sizes = next(iter(self.values())).node.shape_env if self else ShapeEnv()
        symbol = sizes.create_symbol(example, ConstantSource(f"size{example}"), DimDynamic.DYNAMIC)
        return self.setdefault(example, sizes.create_symintnode(symbol, hint=example))


def is_registered_op(target: Any) -> bool:
    """One of `torch.ops`, which may be a higher-order op, such as the launch of a Triton kernel."""
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def has_checkpoint_policy(body: torch.fx.GraphModule) -> bool:
    return "_checkpoint_context_fn" in body.meta


def copy_of(graph: torch.fx.Graph) -> torch.fx.Graph:
    """With the source of each input, by which AOTAutograd writes its guards."""
    copy = torch.fx.Graph()
    copies: dict[Any, Any] = {}
    copy.output(copy.graph_copy(graph, copies))
    for node, new in copies.items():
        if hasattr(node, "_dynamo_source"):
            new._dynamo_source = node._dynamo_source
    return copy
