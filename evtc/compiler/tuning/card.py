"""The GPU that candidates are timed on."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from evtc import private

Call = Callable[[], object]
MOST_REPEATS = 8  # calls in one turn
_TURN_MICROSECONDS = 1000  # a slow call is repeated less, to keep its turn near this
_CALLS_A_TURN = 8  # the rest of a turn takes the host as long to queue as so many calls
_CYCLES_A_MICROSECOND = 2000


class Card:
    def __init__(self, device: torch.device, arch: str) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device, self.arch, self.cache_bytes = device, arch, properties.L2_cache_size
        self.name = f"{properties.name}, {properties.multi_processor_count} SMs"

    @staticmethod
    def find(device: torch.device, arch: str) -> "Card | None":
        """The tensors' GPU, or for tensors on none the current one, if it runs kernels of `arch`."""
        if device.type != "cuda":
            if not torch.cuda.is_available():
                return None
            device = torch.device("cuda", torch.cuda.current_device())
        major, minor = torch.cuda.get_device_capability(device)
        return Card(device, arch) if arch.removesuffix("a") == f"sm_{major}{minor}" else None

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Within, ops are hidden from autograd and from modes that record them, as checkpointing's does."""
        with torch.cuda.device(self.device), torch.no_grad(), private.no_dispatch_modes(), private.no_torch_function():
            yield

    def race(self, calls: Sequence[Call], rounds: int) -> list[float]:
        """Each call's median microseconds on the device. A card throttles as it heats, so they take shuffled turns.

        It captures no graph, since a capture fails if another of the user's threads calls CUDA meanwhile.
        """
        filler = torch.zeros(self.cache_bytes // 2, dtype=torch.float32, device=self.device)
        torch.cuda.synchronize()  # work on other streams would be timed too
        rough = max(min(self._turn(calls[0], 1, _TURN_MICROSECONDS, filler)() for _ in range(3)), 1.0)
        repeats = max(1, min(MOST_REPEATS, round(_TURN_MICROSECONDS / rough)))
        host = 0 if rough > _TURN_MICROSECONDS else max(map(host_microseconds, calls))
        lead = 0 if rough > 4 * host else 2 * (repeats + _CALLS_A_TURN) * host
        turns: list[list[Callable[[], float]]] = [[] for _ in calls]
        shuffler = random.Random(0)
        for _ in range(rounds):
            for number in shuffler.sample(range(len(calls)), len(calls)):
                turns[number].append(self._turn(calls[number], repeats, lead, filler))
        return [statistics.median(turn() for turn in each) for each in turns]

    def _turn(self, call: Call, repeats: int, lead: float, filler: torch.Tensor) -> Callable[[], float]:
        """Queue the calls behind a pause of `lead` microseconds, so that the device never waits for the host."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if lead:
            private.spin(int(lead * _CYCLES_A_MICROSECOND))
        filler.sum()  # reading twice L2's size leaves nothing of the last turn there
        start.record()
        for _ in range(repeats):
            call()
        end.record()

        def microseconds() -> float:
            end.synchronize()
            return 1e3 * start.elapsed_time(end) / repeats

        return microseconds


def host_microseconds(call: Call) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - start)

    return min(once(), once())
