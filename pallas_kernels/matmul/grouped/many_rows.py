"""Any number of rows. XLA first copies them into the order of their experts, so that a group's rows are adjacent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.matmul.grouped.cut import ALIGNMENT, Cut, aligned
from pallas_kernels.matmul.grouped.kernel import Group, multiply_groups
from pallas_kernels.mosaic.inline import Ref

NAME = "mgpu_experts_sorted"
_MOST_ROWS = 128  # of a group: two tiles of results then take half of a thread's registers


class _Order(NamedTuple):
    """Each expert's rows start at a multiple of 8, and are cut into groups of `height`."""

    seats: Int32[Array, "rows top"]
    """Each choice's place among the sorted rows."""
    table: Int32[Array, "3 groups"]
    """Each group's expert, its first seat, and how many rows its expert has from there on: none if it is spare."""
    height: int
    size: int


def project(
    x: Float[Array, "rows inputs"], matrices: Float[Array, "experts outputs inputs"], chosen: Int32[Array, "rows top"]
) -> Float[Array, "rows top outputs"]:
    order = _order(chosen, len(matrices))
    return _take(_multiply(_sorted(x, order), matrices, order, gated=False, dtype=x.dtype), order.seats)


def swiglu(
    x: Float[Array, "rows hidden"],
    gate_up: Float[Array, "experts 2*width hidden"],
    down: Float[Array, "experts hidden width"],
    chosen: Int32[Array, "rows top"],
) -> Float32[Array, "rows top hidden"]:
    order = _order(chosen, len(down))
    activations = _multiply(_sorted(x, order), gate_up, order, gated=True, dtype=x.dtype)
    return _take(_multiply(activations, down, order, gated=False, dtype=jnp.float32), order.seats)


def most_seats(choices: int, experts: int) -> int:
    """The last group reads a whole group's rows, however few are its own."""
    return aligned(choices + (ALIGNMENT - 1) * min(experts, choices)) + _MOST_ROWS


def _order(chosen: Int32[Array, "rows top"], experts: int) -> _Order:
    # Half as many again as an expert's even share, so that most experts are one group and are read once.
    height = min(max(aligned(3 * chosen.size // (2 * experts)), 16), _MOST_ROWS)
    groups = (chosen.size + (height - 1) * min(experts, chosen.size)) // height
    each = jnp.arange(experts)
    ranks = jnp.cumsum((chosen[..., None] == each).any(axis=1), axis=0)
    counts = ranks[-1]

    def starts(sizes: Int32[Array, " experts"]) -> Int32[Array, " experts"]:
        return jnp.where(each < each[:, None], sizes, 0).sum(axis=1)

    first_seat, first_group = starts(-(-counts // ALIGNMENT) * ALIGNMENT), starts(-(-counts // height))
    number = jnp.arange(groups)
    owner = (first_group <= number[:, None]).sum(axis=1) - 1
    done = (number - _take(first_group, owner)) * height
    table = jnp.stack([owner, _take(first_seat, owner) + done, _take(counts, owner) - done])
    seats = jnp.take_along_axis(first_seat + ranks - 1, chosen, axis=1, mode="clip")
    seats = lax.optimization_barrier(seats)  # or XLA works them out again for every element that it gathers
    return _Order(seats, table, height, most_seats(chosen.size, experts))


def _sorted(x: Float[Array, "rows inputs"], order: _Order) -> Float[Array, "seats inputs"]:
    rows = jnp.broadcast_to(jnp.arange(len(x))[:, None], order.seats.shape)
    return _take(x, jnp.zeros(order.size, jnp.int32).at[order.seats].set(rows, unique_indices=True))


def _multiply(
    x: Float[Array, "seats inputs"],
    matrices: Float[Array, "experts outputs inputs"],
    order: _Order,
    gated: bool,
    dtype: DTypeLike,
) -> Float[Array, "seats width"]:
    groups, width = order.table.shape[1], matrices.shape[1] // (1 + gated)

    def locate(table: Ref, number: Int32[Array, ""]) -> Group:
        expert, first, left = (table[field * groups + number] for field in range(3))
        return Group(left > 0, expert, first, lambda row: jnp.where(row < left, first + row, -1))

    cut, out = Cut.tuned(order.height, x.shape[1], width, gated), jax.ShapeDtypeStruct((len(x), width), dtype)
    return multiply_groups(x, matrices, order.table.ravel(), locate, groups, cut, out)


def _take(x: Array, rows: Int32[Array, "..."]) -> Array:
    return jnp.take(x, rows, axis=0, mode="clip")
