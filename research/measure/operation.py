"""What the benchmarks of single operations share: a cold L2, calls repeated on the device, and their columns."""

import dataclasses
import math
from typing import Any, Self

from research.measure import roofline
from research.measure.timing import Timing

COLD_BYTES = 400e6
"""Bytes read between two uses of an operand on a GPU: eight times an H100's L2."""
_MOST_COPIES = 256
_BYTES_PER_DISPATCH = 25e9


@dataclasses.dataclass(frozen=True)
class OperationTiming:
    route: str
    kernel: str
    us_per_call: float
    us_spread: float
    compile_s: float
    bytes: int
    flops: int
    tb_per_s: float
    roofline_fraction: float
    relative_error: float

    @classmethod
    def of(cls, run: Timing, calls: int, *, bytes: int, flops: int, **fields: Any) -> Self:
        """From the time of a run of `calls` calls, each of which moves `bytes`."""
        seconds = run.median / calls
        return cls(
            us_per_call=1e6 * seconds,
            us_spread=1e6 * run.spread / calls,
            bytes=bytes,
            flops=flops,
            tb_per_s=bytes / seconds / 1e12,
            roofline_fraction=roofline.roofline_fraction(seconds, bytes=bytes, flops=flops),
            **fields,
        )


def copies_for_cold_cache(bytes_per_call: int) -> int:
    """How many copies, read in turn, push each other out of L2. Calls under 1 MB may stay partly warm."""
    return min(1 + math.ceil(COLD_BYTES / bytes_per_call), _MOST_COPIES)


def repeats(bytes_per_call: int, copies: int, least_calls: int, most_laps: int) -> tuple[int, int]:
    """The calls in a lap over the copies, and the laps in a dispatch. With too few, the host is what is timed."""
    calls = math.ceil(least_calls / copies) * copies
    return calls, min(math.ceil(_BYTES_PER_DISPATCH / (bytes_per_call * calls)), most_laps)
