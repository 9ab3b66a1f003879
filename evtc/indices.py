"""Row and column indices, for masks and position-dependent epilogues."""

import torch
from torch.overrides import handle_torch_function, has_torch_function


def rows(accum: torch.Tensor) -> torch.Tensor:
    """The row indices of `accum (..., M, N)`, in int64 and of shape `(M, 1)`."""
    if has_torch_function((accum,)):
        return handle_torch_function(rows, (accum,), accum)
    return torch.arange(accum.shape[-2], device=accum.device)[:, None]


def cols(accum: torch.Tensor) -> torch.Tensor:
    """The column indices of `accum (..., M, N)`, in int64 and of shape `(N,)`."""
    if has_torch_function((accum,)):
        return handle_torch_function(cols, (accum,), accum)
    return torch.arange(accum.shape[-1], device=accum.device)
