"""The GPU that kernels are chosen for, and the cost model's constants, which `evtc fit` measures and prints."""

from dataclasses import dataclass, field
from typing import NamedTuple

MEMORY_RATES = (2000, 3350, 4800)  # GB/s of the H100 PCIe, the H100 and the H200. A Hopper counts as the nearest

_SUSTAINED = 5 / 6  # of that rate, which a long pass over memory reaches
_MULTIPLICATIONS = 3.5e8 / 132  # in 16 bits, by one of Hopper's SMs in a microsecond of sustained load


class Costs(NamedTuple):
    """Of Hopper's kernel, in cycles unless a comment says otherwise."""

    memory: float = 0.44  # bytes that memory gives in a cycle, for each GB/s
    l2: float = 62  # bytes that L2 gives an SM in a cycle
    line: float = 1.85  # for TMA to load a line
    latency: float = 1660  # of a load, which the pipeline's other stages cover
    scratch: float = 6650  # bytes of shared memory for each byte that the epilogue moves at a point
    contention: float = 0.5  # that 128 bytes through that scratch take from the mainloop
    start: float = 2620  # a launch
    crowded: float = 1800  # more, if it leaves the next kernel too few SMs to set itself up on
    finish: float = 2000  # split-K's second kernel
    term: float = 1320  # each of the terms that it adds one after another
    term_bytes: float = 8.3  # that each partial product costs, as if it came from memory
    throttle: float = 0.29  # how much the clock slows under load
    throttle_after: float = 650_000  # when it is half there
    mainloop: float = 300  # beside its steps
    epilogue: float = 260  # beside its points
    reduction: float = 1260  # along rows, for each block of them
    # For 128 points, an instruction and a byte: in ping-pong, in its last tile, and in a cooperative tile.
    hidden_instruction: float = 1.55
    hidden_byte: float = 10.8
    last_instruction: float = 2.45
    last_byte: float = 1.4
    shared_instruction: float = 0.78
    shared_byte: float = 5
    transposed: float = 1.5  # instructions' worth for each byte that a swapped tile moves
    # How nearly the longer of two things that happen at once is all that counts, as a norm's power.
    step_overlap: float = 10
    turn_overlap: float = 12
    l2_overlap: float = 4
    memory_overlap: float = 2.9


@dataclass(frozen=True)
class Machine:
    arch: str
    multiprocessors: int
    tf32: bool
    memory_rate: float = MEMORY_RATES[-1]
    costs: Costs = field(default_factory=Costs)

    def microseconds(self, moved: float = 0, multiplications: float = 0) -> float:
        """Roughly, for whole passes that move so many bytes and then large products, where no tiling is known."""
        moving = moved / (_SUSTAINED * self.memory_rate * 1e3)
        return moving + multiplications / (_MULTIPLICATIONS * self.multiprocessors)
