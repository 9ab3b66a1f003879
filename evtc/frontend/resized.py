"""Has real tensors show variables for their sizes, so that a parse can be traced."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from evtc import private
from evtc.ir.variables import fixed

# What these give follows from a call's signature without its sizes.
_SIZELESS = {
    *("data_ptr", "device", "dim", "dtype", "layout", "ndim", "requires_grad", "untyped_storage"),
    *(f"is_{x}" for x in ("complex", "cpu", "cuda", "floating_point", "meta", "neg", "nested", "quantized")),
}


class Resized(TorchFunctionMode):
    """Within, each tensor has the shape and strides of its layout. Any other use of one fixes those."""

    def __init__(self, tensors: Sequence[Tensor], layouts: Sequence[tuple[Any, Any]]) -> None:
        super().__init__()
        self._layouts = dict(zip(map(id, tensors), layouts, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if args and (layout := self._layouts.get(id(args[0]))) and len(args) == 1 and not kwargs:
            if name in ("shape", "stride"):
                return layout[name == "stride"]
            if name == "numel":
                return math.prod(layout[0])
        for x in () if name in _SIZELESS else private.tree_leaves((args, kwargs)):
            for size in chain(*self._layouts.get(id(x), ())):
                fixed(size)
        return func(*args, **(kwargs or {}))
