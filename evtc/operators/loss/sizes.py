"""How many rows or classes a chunk takes: so few that it fits its memory, and so that its tiles fill the GPU."""

import math
from typing import NamedTuple

from evtc.backends.cuda.cost import FULL_TILE, waves
from evtc.compiler.options import MULTIPROCESSORS
from evtc.passes import chunking

_ALIGNMENT = 256  # of chunks: a whole number of any kernel's tiles
_FEWEST_ROWS = 1024  # in a chunk: with fewer, reading and writing the weight's sum takes longer than its GEMM
_LEAST_WORK = 2**35  # multiplications in a chunk's GEMM: with fewer, the host cannot keep up
_SLACK = 4 * 2**20  # bytes: four large tensors live at once, and PyTorch may give each a block 1 MiB too large
_SHARE = 0.24  # of the logits' bytes, for all that a loop holds beside its results
_LEAST_SHARE = 1 / 16  # where they are stored anyway, or where the sums leave no more


class Problem(NamedTuple):
    m: int
    n: int
    itemsize: int  # of the operands
    of_rows: int  # the features of the left operands that get a gradient, in all
    of_weights: int  # and those of the weights
    machine: tuple[str, int] | None = None

    @property
    def multiprocessors(self) -> int:
        return self.machine[1] if self.machine else MULTIPROCESSORS["sm_90a"]

    def rows_with_gradients(self, held: float) -> int:
        """For a forward that makes the gradients, and holds so many bytes a logit. 0 if no worthwhile chunk fits.

        All that a step holds beside the gradients must stay under a quarter of the logits' bytes.
        """
        m, n, itemsize, of_rows, of_weights, _ = self
        k, gradients = max(of_rows, of_weights, 1), of_rows * m + of_weights * n

        def cost(height: int) -> float:
            count = math.ceil(m / height)
            whole, final = (waves(each, of_rows, self.multiprocessors) for each in (height, m - (count - 1) * height))
            return whole * (count - 1) + final + count / 16

        def held_by(height: int) -> float:
            """With the largest of what comes and goes: split-K's sums, scaled rows, and tiles' partial results."""
            passing = self.multiprocessors * math.prod(FULL_TILE) * 4, height * k * itemsize, height * n // 8
            return height * (n + -n % 128) * held + max(passing)

        room = m * n * itemsize // 4 - 4 * (gradients + n) - 32 * m - _SLACK  # and eight numbers a row
        if room < ((2 * k + 256 if of_weights else k) * itemsize + 32) * m:  # what the backward gathers
            return 0
        room += gradients * itemsize  # which do not exist until the backward
        fewest = max(_FEWEST_ROWS if of_weights else _FEWEST_ROWS // 2, _LEAST_WORK // (n * k))
        heights = (height for height in range(_ALIGNMENT, m // 4, _ALIGNMENT) if height >= fewest)
        return min((height for height in heights if held_by(height) <= room), key=cost, default=0)

    def rows(self, held: float) -> int:
        """For any other loop over the rows."""
        m, n, itemsize, _, of_weights, _ = self
        if m * n * held <= chunking.SMALL:
            return m
        room = max(_SHARE * m * itemsize - 4 * of_weights, _LEAST_SHARE * m * itemsize, chunking.SMALL / n)
        most = max(int(room / (held + 0.25)), 1)  # with the tiles' partial results
        step = next(step for step in (_ALIGNMENT, 64, 16, 1) if most >= step)
        return math.ceil(m / math.ceil(m / (most // step * step)) / step) * step

    def classes(self, held: float, are_stored: bool) -> int:
        """For a backward, in the fewest slices. Memory is counted in columns of logits."""
        m, n, itemsize, of_rows, of_weights, _ = self
        if m * n * held <= chunking.SMALL:
            return n
        summed, weight = of_rows * max(4 // itemsize, 1), max(held / itemsize, 1)

        def last(width: int) -> int:
            return (n - 1) % width + 1

        def fits(width: int) -> bool:
            # Until the last slice, the rows' gradient does not exist, and the sum that becomes it can use its place.
            return max(width * weight - of_rows, last(width) * weight) <= room

        def cost(width: int) -> tuple[float, ...]:
            """Slices; then the waves of tiles that make the weight's gradient, the last of each slice partly idle."""
            count, features = math.ceil(n / width), of_weights or of_rows
            whole, final = (math.ceil(waves(each, features, self.multiprocessors)) for each in (width, last(width)))
            return count, whole * (count - 1) + final, width

        room = max((not are_stored) * _SHARE * n - summed, _LEAST_SHARE * n, chunking.SMALL // (m * itemsize))
        if n * weight <= room + summed:
            return n
        return min(filter(fits, range(_ALIGNMENT, n, _ALIGNMENT)), key=cost, default=min(_ALIGNMENT, n))
