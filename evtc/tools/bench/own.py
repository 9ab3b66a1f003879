"""A user's own function as a workload."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from evtc.tools.bench import oracle
from evtc.tools.bench.cases import Case, as_rival
from evtc.tools.bench.race import Call
from evtc.tools.bench.workloads import Workload
from evtc.tools.loader import Example


def workload(example: Example) -> Workload:
    title = example.name + " step" * example.grad
    return Workload(title, example.shape, lambda problem: Own(example, problem.device), None)


class Own(Case):
    """With `example.grad` a call runs the backward too, and returns the gradients after its results."""

    def __init__(self, example: Example, device: str) -> None:
        self.example, self.device = example, device
        self.args, self.kwargs = example.inputs(device)
        self.fn = example.function(device)
        self._gradients: list[Tensor] = []

    def compile(self, **options: Any) -> Any:
        with torch.set_grad_enabled(self.example.grad):
            return self.example.plan(self.device, arch=None, **options).compile(*self.args, **self.kwargs)

    def fused(self, **options: Any) -> Call:
        plan = self.example.plan(self.device, arch=None, **options)
        return functools.partial(self._run, plan, self.args, self.kwargs)

    def rival(self, name: str) -> Call:
        if name != "bare":
            return functools.partial(self._run, as_rival(name, self._stock(self.fn)), self.args, self.kwargs)
        a, b = self.args[0].detach(), _joined(self.args[1], self.example.call == "linear").detach()
        if not self.example.grad:
            return functools.partial(_product, a, b)
        g = oracle.randn(*self.example.shape[:2], device=self.device, dtype=a.dtype)
        return lambda: (a @ b, g @ b.T, g.T @ a)

    def work(self) -> tuple[float, Sequence[Any]]:
        m, n, k = self.example.shape
        return 2 * m * n * k * (3 if self.example.grad else 1), [*self.args, self.kwargs]

    def compare(self, result: Any) -> Any:
        """None for a function that draws random numbers, whose truth is not known."""
        return None if self._exact is None else (result, self._exact)

    @functools.cached_property
    def _exact(self) -> Any:
        def widened(x: Tensor) -> Tensor:
            return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

        fn = copy.deepcopy(self.fn).double() if isinstance(self.fn, torch.nn.Module) else self.fn
        stock, inputs = self._stock(fn, functools.partial(oracle.eager, None)), (self.args, self.kwargs)
        state = torch.cuda.get_rng_state if self.device == "cuda" else torch.get_rng_state
        before = state()
        with oracle.default_dtype(torch.float64):
            found = self._run(stock, *tree_map_only(Tensor, widened, inputs))
        return found if torch.equal(state(), before) else None

    def _stock(self, fn: Any, multiply: Callable[[Tensor, Tensor], Tensor] | None = None) -> Callable[..., Any]:
        transposed, product = self.example.call == "linear", multiply or _product
        return lambda a, b, /, *args, **kwargs: fn(product(a, _joined(b, transposed)), *args, **kwargs)

    def _run(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if not self.example.grad:
            return forward(*args, **kwargs)
        with torch.enable_grad():
            results = forward(*args, **kwargs)
        outputs, leaves = ([x for x in tree_leaves(xs) if _is_differentiable(x)] for xs in (results, (args, kwargs)))
        self._gradients = self._gradients or [torch.randn_like(x) for x in outputs]
        found = torch.autograd.grad(outputs, leaves, self._gradients, materialize_grads=True) if outputs else ()
        return tree_map_only(Tensor, Tensor.detach, results), found


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _joined(b: Any, transposed: bool) -> Tensor:
    b = torch.cat(b, dim=0 if transposed else 1) if isinstance(b, tuple) else b
    return b.T if transposed else b


def _product(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's fastest GEMM for the dtype."""
    if a.dtype == torch.int8:
        return torch._int_mm(a, b)
    if a.dtype in oracle.FP8 and a.is_cuda:
        one = torch.ones((), device=a.device)
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
    return oracle.eager(None, a, b)
