"""How much a function may ask of the frontend. Past these it is refused quickly; below them time is linear."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from evtc.ir.node import MAX_RANK

MAX_NODES = 100_000  # in the graph; an op is one to a few
MAX_UNROLLING = 50_000  # loop iterations and helper calls, all together
MAX_WHILE = 2_000  # iterations of one `while`, so that one which never ends is refused long before MAX_NODES
MAX_DEPTH = 48  # helpers within helpers
MAX_INT_BITS = 1 << 16  # of an int that is worked out while parsing
MAX_RESULTS = 50_000  # tensors and containers that are returned
MAX_VIEWS = 256  # views of views that one write in place goes back through
MAX_PIECES = 4096  # of a split or a cat
MAX_LITERAL = 256  # elements of a tensor that is written out in the function
MAX_GATHERED = 16  # elements that `gather` finds by a reduction each; more are looked up in memory
MAX_SIZE_BITS = 40  # of a dimension's size; a loop is cut into pieces of 31 bits

# By a function's name and its number of arguments.
_BITS: dict[tuple[str, int], Callable[..., int]] = {
    ("pow", 2): lambda base, exponent: (base.bit_length() - 1) * exponent if base else 0,
    ("lshift", 2): lambda n, places: places,
    ("mul", 2): lambda a, b: a.bit_length() + b.bit_length() - 1,
    ("round", 2): lambda n, digits: -3 * digits,
    ("factorial", 1): lambda n: n,
    ("perm", 1): lambda n: n,
    ("perm", 2): lambda n, k: k * (k <= n),
    ("comb", 2): lambda n, k: min(k, n - k),
}


def bits_needed(function: str, numbers: Sequence[Any]) -> int:
    """At least how long an int Python would make for this."""
    rule = _BITS.get((function, len(numbers)))
    return rule(*numbers) if rule and all(isinstance(n, int) for n in numbers) else 0


def check_shape(shape: Sequence[int]) -> str:
    """Why no tensor may have this shape, if there is a reason."""
    if len(shape) > MAX_RANK:
        return f"this tensor passes the limit of {MAX_RANK} dimensions"
    if any(size > 2**MAX_SIZE_BITS for size in shape):
        return f"a size of this tensor passes the limit of 2**{MAX_SIZE_BITS}"
    return "this tensor has too many elements to count in 64 bits" if math.prod(shape) >= 2**63 else ""
