"""Before prefill, one launch widens the blocks that many thread blocks will read, into a scratch of bounded size.

Neighbouring spans that continue one sequence form a run, and share its blocks. Runs take the scratch's slots in order,
each from its oldest block on. What finds no slot, prefill's producers widen for themselves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Int32, UInt16

from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import RECORD, PagedCache, PageLayout
from pallas_kernels.attention.hopper.source import BLOCK, Source
from pallas_kernels.formats.packing import STRIP
from pallas_kernels.mosaic import sync, unswizzled
from pallas_kernels.mosaic.inline import Ref

_RECORDS = BLOCK // RECORD


class Room(NamedTuple):
    bytes: int
    readers: int
    """The fewest thread blocks that must read a run's blocks, to repay their trip through memory."""


ROOM = Room(bytes=128 * 2**20, readers=32)


class Widened(NamedTuple):
    """The first `counts[s]` blocks that span `s` reads are in the slots from `firsts[s]` on."""

    words: UInt16[Array, "records strips 128"]
    """In the order slot, KV head, side, record."""
    firsts: Int32[Array, " spans"]
    counts: Int32[Array, " spans"]

    def block(self, layout: PageLayout, slot: Array, head: Array, side: int) -> Ref:
        return _block(self.words, layout, slot, head, side)


class Jobs(NamedTuple):
    """For each slot: the span whose table to use, the block, and `Source`'s bounds. An unused slot has an end of 0."""

    spans: Int32[Array, " slots"]
    blocks: Int32[Array, " slots"]
    oldest: Int32[Array, " slots"]
    ends: Int32[Array, " slots"]


def widen_ahead(cache: PagedCache, batch: Batch, *, group: int, window: int | None, room: Room) -> Widened | None:
    """For spans of up to 128 rows. None if no batch of this shape could gain."""
    layout, (spans, pages) = cache.layout, batch.tables.shape
    slot_bytes = 2 * 2 * BLOCK * layout.kv_heads * layout.head_dim
    slots = min(room.bytes // slot_bytes, spans * pl.cdiv(pages * layout.page_size, BLOCK))
    fewest = pl.cdiv(room.readers, group)
    if not slots or spans < fewest or (window and pl.cdiv(window, BLOCK) + 1 < fewest):
        return None
    jobs, firsts, counts = assign(batch, page_size=layout.page_size, window=window, slots=slots, fewest=fewest)
    return Widened(_widen(cache, batch.tables, jobs), firsts, counts)


def assign(
    batch: Batch, *, page_size: int, window: int | None, slots: int, fewest: int
) -> tuple[Jobs, Int32[Array, " spans"], Int32[Array, " spans"]]:
    """Gives slots to the runs of at least `fewest` spans. Returns the jobs, and `Widened`'s firsts and counts."""
    number, ends, opens = jnp.arange(len(batch.rows)), batch.starts + batch.rows, ~_continues(batch, page_size)
    oldest = jnp.maximum(batch.starts - window + 1, 0) if window else jnp.zeros_like(ends)
    low, high = oldest // BLOCK, pl.cdiv(ends, BLOCK)
    so_far = number <= number[:, None]  # Sums over this make fewer launches than scans do.
    first = jnp.where(so_far & opens, number, 0).max(1)
    last = jnp.where(~so_far & opens, number, len(number)).min(1) - 1
    wanted = jnp.where((batch.rows > 0) & (last - first + 1 >= fewest), high[last] - low[first], 0)
    stop = jnp.where(so_far & opens, wanted, 0).sum(1)
    shift = stop - wanted - low[first]  # from a block to its slot
    counts = jnp.where(wanted > 0, jnp.clip(slots - shift - low, 0, high - low), 0)

    slot = jnp.arange(slots)
    owner = jnp.minimum((stop <= slot[:, None]).sum(1), len(number) - 1)  # the first span of its run
    jobs = Jobs(last[owner], slot - shift[owner], oldest[owner], jnp.where(slot < stop[-1], ends[last[owner]], 0))
    return jobs, low + shift, counts


def _continues(batch: Batch, page_size: int) -> Bool[Array, " spans"]:
    """Whether a span starts where the one before it ends, and its table agrees on all pages up to there."""
    before = jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), batch)
    unread = jnp.arange(batch.tables.shape[1]) * page_size >= batch.starts[:, None]
    agrees = ((batch.tables == before.tables) | unread).all(1) & (batch.starts == before.starts + before.rows)
    return agrees & (batch.rows > 0) & (before.rows > 0) & (jnp.arange(len(agrees)) > 0)


def _widen(cache: PagedCache, tables: Int32[Array, "spans pages"], jobs: Jobs) -> UInt16[Array, "records strips 128"]:
    layout, slots = cache.layout, len(jobs.ends)

    def widen_blocks(pool: Ref, tables: Ref, jobs: Jobs, out: Ref, staged: Ref) -> None:
        slot, head = lax.axis_index("slot"), lax.axis_index("head")
        sync.follow_previous_launch()
        span, block, oldest, end = (field[slot] for field in jobs)

        @pl.when(end > 0)
        def _() -> None:
            source = Source(layout, pool, tables.at[span], head, oldest, end)
            place = source.locate(block)
            loaded = [source.load(side, place) for side in layout.sides]
            for number, side in enumerate(layout.sides):
                source.fill(staged.at[number], side, place, loaded[number])
                plgpu.copy_smem_to_gmem(staged.at[number], _block(out, layout, slot, head, number))
            plgpu.wait_smem_to_gmem(0)

    shape = slots * layout.kv_heads * 2 * _RECORDS, layout.head_dim // STRIP, RECORD * STRIP
    return plgpu.kernel(
        widen_blocks,
        out_type=jax.ShapeDtypeStruct(shape, jnp.uint16),
        scratch_types=(unswizzled.blocks(2, _RECORDS, layout.head_dim),),
        grid=(slots, layout.kv_heads),
        grid_names=("slot", "head"),
        compiler_params=sync.PARAMS,
    )(cache.words, tables, jobs)


def _block(words: Ref, layout: PageLayout, slot: Array, head: Array, side: int) -> Ref:
    return words.at[pl.ds(((slot * layout.kv_heads + head) * 2 + side) * _RECORDS, _RECORDS)]
