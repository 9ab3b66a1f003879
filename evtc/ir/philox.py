"""Philox2x32-10 in torch ops. Kernels give the same bits."""

import torch

STREAM = 2**34  # between the positions of two functions of one call, or of two groups
_MULTIPLIER = 0xD256D193
_GOLDEN = 0x9E3779B9
_ROUNDS = 10
_WORD = 2**32 - 1


def philox(x0: torch.Tensor, x1: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two random words from a counter's two words and a key. Each word is an int64 in [0, 2**32)."""
    for _ in range(_ROUNDS):
        product = x0 * _MULTIPLIER  # it may wrap into the sign, which leaves its 64 bits right
        x0, x1 = ((product >> 32) & _WORD) ^ key ^ x1, product & _WORD
        key = (key + _GOLDEN) & _WORD
    return x0, x1


def uniform(seed: torch.Tensor, index: torch.Tensor, site: int) -> torch.Tensor:
    """float32 in [0, 1) for each int64 `index`. `seed` is two int64: the counter's start, and the key.

    A counter serves the four of 16 neighbours that one thread of an MMA holds: 2q and 2q + 1 take its first word, and
    8 + 2q and 9 + 2q its second. The odd one of each pair takes the word times 2^32 over the golden ratio, which
    spreads the 2^32 possible pairs evenly over the unit square.
    """
    counter = seed[0] + (index >> 4 << 2) + (index >> 1 & 3) + (torch.full_like(seed[0], site) << 48)
    x0, x1 = philox(counter & _WORD, (counter >> 32) & _WORD, seed[1] & _WORD)
    word = torch.where((index & 8) == 8, x1, x0)
    return (torch.where((index & 1) == 1, word * _GOLDEN & _WORD, word) >> 8).to(torch.float32) * 2.0**-24
