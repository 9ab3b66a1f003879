"""The one node type. Nodes are immutable and interned, so equal expressions are the same object.

A node knows its dtype and rank but no sizes: `ir.shapes` works those out for each call.

| op | arguments | attrs | meaning |
|---|---|---|---|
| *Python numbers, worked out on the host; the dtype is `bool`, `int` or `float`* | | | |
| `const` | | value | a literal, which may go into a kernel's source |
| `number` | | name | a run-time parameter |
| `size` | tensor | dim | that dimension's size |
| `known` | | value | a `size` once the call's shapes are known; passed at run time, so it compiles nothing |
| `host` | numbers | function | `ir.host.FUNCTIONS[function](*numbers)` |
| *Tensors* | | | |
| `input` | | name | the accumulator, an argument, or the random seed |
| `scalar` | number | | the number as a 0-dim tensor; a float is not rounded to the dtype |
| | number | "reciprocal" | the same, of a divisor: on the CPU, a product with it is a division |
| a primitive's name | tensors | | elementwise and broadcasting: see `ir.primitives` |
| `convert` | tensor | | a change of dtype by promotion, which never rounds a float |
| `cast` | tensor | | a change of dtype that the user wrote, which rounds |
| `iota` | n | | `arange(n)` in int64 |
| `bound` | | 0 or 1 | where the group starts or ends among the rows of a ragged call, as a 0-dim int64 |
| `random` | seed, *sizes | site, and perhaps a stream | float32, uniform in [0, 1): see `ir.philox` |
| `reshape`, `expand` | tensor, *sizes | | as in PyTorch, with every size given (no -1) |
| `permute` | tensor | *order | as in PyTorch |
| `slice` | tensor, start, length | dim, step | elements `start + step * i`, all in range; `step` may be negative |
| `cat` | tensors | dim | as in PyTorch; all have the node's dtype |
| `take` | table, index, inverse | | `table[index]`, summed over the index's last dimension: see `build.take` |
| `reduce` | tensor | kind, *dims | one of `REDUCTIONS`, keeping its dims with size 1 |
| `matmul` | a, *b, ... | parts | a sum of products, each `a` times its `parts` of `b` side by side: see `ir.products` |
| `call` | any | kind, body | a product that is not dense, or a sort, with several results: see `ir.operators` |
| `result` | call | i | one of them |
| `surrogate` | value, proxy | | `value`, differentiated as `proxy` is |

Sizes, starts and lengths are ints that depend on `const` and `size` alone. `ir.stage` adds the leaves of a kernel.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from evtc.ir.variables import Variable, fixed

DType = torch.dtype | type
MAX_RANK = 64
VIEWS = frozenset({"reshape", "expand", "permute", "slice"})
PRODUCTS = frozenset({"matmul", "call"})
# "m2" is the sum of squared deviations from the mean.
REDUCTIONS = frozenset({"sum", "prod", "amax", "amin", "logsumexp", "m2"})

_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Node]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


class Node:
    __slots__ = ("__weakref__", "args", "attrs", "dtype", "op", "rank")
    op: str
    args: tuple["Node", ...]
    attrs: tuple[Any, ...]
    dtype: Any  # a DType
    rank: int

    def __new__(cls, op: str, args: Iterable["Node"], attrs: Iterable[Any], dtype: DType, rank: int = 0) -> "Node":
        args, attrs = tuple(args), tuple(attrs)
        if Variable in map(type, attrs):
            attrs = attrs if op == "known" else tuple(map(fixed, attrs))  # it alone reaches no kernel's source
            text = repr([(id(x),) if type(x) is Variable else x for x in attrs] if op == "known" else attrs)
        else:
            text = repr(attrs)
        # repr tells 1 from True and 0.0 from -0.0, and makes NaN equal to itself. A live node keeps its ids in use.
        key = (op, tuple(map(id, args)), text, dtype, rank)
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = super().__new__(cls)
                for name, value in (("op", op), ("args", args), ("attrs", attrs), ("dtype", dtype), ("rank", rank)):
                    object.__setattr__(node, name, value)
        return node

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a node is immutable")

    def __repr__(self) -> str:
        return f"<{self.op}{list(self.attrs) or ''} {self.dtype} rank {self.rank}>"

    @property
    def is_host(self) -> bool:
        return isinstance(self.dtype, type)

    @property
    def operands(self) -> list["Node"]:
        """The tensors among its arguments."""
        return [arg for arg in self.args if not isinstance(arg.dtype, type)]

    def with_args(self, args: Iterable["Node"]) -> "Node":
        return Node(self.op, args, self.attrs, self.dtype, self.rank)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each node under `roots` once, after its arguments. A node that `stop` picks is given but not entered."""
    seen: set[Node] = set()
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(list(roots)))]
    while stack:
        parent, rest = stack[-1]
        for node in rest:
            if node not in seen:
                seen.add(node)
                if (stop is None or not stop(node)) and node.args:
                    stack.append((node, iter(node.args)))
                    break
                yield node
        else:
            stack.pop()
            if parent is not None:
                yield parent


def tensors_under(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """As `walk`, for the tensors whose values `roots` need. One that only gives a size is not among them."""
    return [node for node in walk(roots, stop=lambda node: node.is_host or stop(node)) if not node.is_host]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed: floats narrower than float32 widen to it."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


def is_exact(node: Node) -> bool:
    """Whether a tensor's dtype holds its value as it is."""
    return node.op == "cast" or node.dtype == compute_dtype(node.dtype)
