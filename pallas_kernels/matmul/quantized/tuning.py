"""The default tiles of a packed product, from a model of the busiest SM's time.

Its counts of instructions and registers are the assembler's. Its latencies are fitted to timings on an H100.
"""

import dataclasses
import functools
import itertools
import math

from pallas_kernels.errors import InputError
from pallas_kernels.matmul.quantized.shape import Problem, Shape
from pallas_kernels.matmul.quantized.tiles import CHOICES, PackedTiles
from pallas_kernels.matmul.weights.layout import STEP, TILE

_LANE_REGISTERS = 512  # of each of an SM's four schedulers
_TRIED = {"tiles": CHOICES["tiles"], "splits": (1, 2, 4, 8, 16), "teams": CHOICES["teams"], "depth": (1, 2, 4)}
_UNPACKING = {2: 20, 4: 28, 5: 59, 8: 40}  # instructions for a block, by bits
_LOAD_CYCLES, _FIRST_LOAD_CYCLES = 670, 390  # a turn's loads; each block that a warp loads in its first turn
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 66, 1700  # to one SM; to all
_SPARE_REGISTERS = 1.15  # Given the room, the assembler takes more than it needs.
_ISSUE_CYCLES = 0.5
_STAGING_CYCLES = 300  # for a piece of each row after the first, which every thread block repeats
_OVERLAP = 2.2  # The order of the norm that joins the loop's time and memory's.
_PREFETCHED_BYTES = 48 * 1024  # for each SM: three times what memory delivers during its latency


@functools.cache
def ranked(problem: Problem, tiles: PackedTiles | None) -> tuple[Shape, ...]:
    """The cuts that have the given settings, from the fastest by the model."""
    given, fields = tiles.given if tiles else {}, vars(problem).values()
    settings = itertools.product(*([given[name]] if name in given else tried for name, tried in _TRIED.items()))
    shapes = [shape for own in settings if _valid(shape := Shape(*fields, *own, ahead=0))]
    if not shapes:
        raise InputError(
            f"{', '.join(f'{name}={value}' for name, value in given.items())} cannot cut this product; teams * splits "
            f"must be a multiple of 4 up to 32, depth must divide {problem.steps}, tiles must be even if gated, and "
            "the sums must fit shared memory"
        )
    shapes.sort(
        key=lambda shape: (max(_registers(shape) - _most_registers(shape), 0), shape.depth == 1, _cycles(shape))
    )
    return tuple(dataclasses.replace(shape, ahead=given.get("ahead", _ahead(shape))) for shape in shapes)


def _ahead(shape: Shape) -> int:
    """A prefetch slows the loop, and pays only by filling the wait for a rotation."""
    if not (shape.staged and shape.format.rotation):
        return 0
    enough = math.ceil(_PREFETCHED_BYTES / (_resident(shape) * _turn_bytes(shape)))
    return min(enough, shape.turns, CHOICES["ahead"][-1])


def _valid(shape: Shape) -> bool:
    divides = shape.warps % 4 == shape.steps % shape.depth == shape.tiles % (1 + shape.gated) == 0
    return divides and shape.warps <= 32 and shape.shared_bytes <= shape.device.shared_bytes


def _registers(shape: Shape) -> int:
    """With fewer, the loop spills."""
    sums = shape.tiles * (2 if shape.rows == 1 else 4 * shape.octets)
    groups = shape.format.groups(STEP) * (1 + shape.format.zeros)
    loads = shape.depth * (shape.tiles * (shape.format.bits + groups) + 8 * shape.octets)
    widened = 2 * shape.octets * max(shape.tiles * shape.depth - 3, 0) * (shape.octets > 1)  # kept between octets
    return 23 + sums + loads + widened + 6 * shape.tiles + 8 * shape.octets


def _most_registers(shape: Shape) -> int:
    """Only a thread block's size limits what the assembler takes."""
    return min(255, _LANE_REGISTERS // (shape.warps // 4) // 8 * 8)


def _share(shape: Shape) -> int:
    """The thread blocks of the busiest SM."""
    return -(-shape.ctas * shape.chunks // shape.device.sms)


def _resident(shape: Shape) -> int:
    """Those that run at once."""
    taken = min(int(_SPARE_REGISTERS * _registers(shape)), _most_registers(shape))
    return min(
        _share(shape), _LANE_REGISTERS // taken // (shape.warps // 4), shape.device.shared_bytes // shape.shared_bytes
    )


def _turn_bytes(shape: Shape) -> int:
    """A thread block's codes."""
    return shape.warps * shape.tiles * shape.depth * TILE * STEP * shape.format.bits // 8


def _cycles(shape: Shape) -> float:
    """A turn waits for the schedulers, for one warp's loads and for L2, and the loop for memory. They overlap in part.

    Nothing hides the arithmetic of the last turn.
    """
    resident, octets, unpacking = _resident(shape), shape.octets, _UNPACKING[shape.format.bits]
    waves = (_share(shape) / resident + math.ceil(_share(shape) / resident)) / 2  # A last, thin one is quicker.
    sharing = resident * shape.warps / 4
    subtractions = (not shape.raised) + shape.format.zeros
    block = max(2 * unpacking, unpacking + 16 * subtractions + 6 + 12 * octets)  # A bit operation takes two cycles.
    issued = 15 * (1 + -(-shape.tiles // shape.splits)) + shape.depth * (shape.tiles * block + 24 * octets)
    issued *= _ISSUE_CYCLES
    moved = resident * (_turn_bytes(shape) + 2 * STEP * shape.stride * shape.rows * (not shape.staged))
    turn = math.hypot(sharing * issued, _LOAD_CYCLES + issued, moved / _L2_BYTES_PER_CYCLE)
    memory = shape.width * (1 + shape.gated) * shape.inputs * shape.format.bits / 8 / _MEMORY_BYTES_PER_CYCLE
    ends = _FIRST_LOAD_CYCLES * shape.tiles * shape.depth + sharing * (150 + 10 * shape.tiles * octets)
    return (
        waves * ends
        + shape.staged * _share(shape) * (shape.rows - 1) * shape.pieces * _STAGING_CYCLES
        + sharing * issued
        + ((waves * shape.turns * turn) ** _OVERLAP + memory**_OVERLAP) ** (1 / _OVERLAP)
    )
