"""Norms, RoPE, rotation, quantization and the append in one launch: a warp takes one head of one token."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt16

from pallas_kernels.attention import kept
from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import RECORD, PagedCache, PageLayout, Side
from pallas_kernels.attention.heads import HeadNorm, Heads
from pallas_kernels.formats import Hadamard
from pallas_kernels.formats.packing import STRIP, planes
from pallas_kernels.mosaic import groupwise, memory, rows, sync
from pallas_kernels.mosaic.inline import Ref
from pallas_kernels.mosaic.target import Target


@functools.cache
def obstacle(layout: PageLayout) -> str | None:
    """What in this format the kernel cannot do, or None."""
    for codec, dim, *_ in layout.sides:
        if codec.transform not in (None, Hadamard()):
            return f"the transform {codec.transform}"
        if codec.bits not in (4, 8, 16, 32):
            return f"{codec.bits}-bit codes"
        if found := groupwise.obstacle(codec.encode, codec.group_size(dim)):
            return f"{found} in {type(codec).__name__}.encode"
    return None


@functools.partial(jax.jit, static_argnames="target")
def ingest(
    heads: Heads, norm: HeadNorm | None, cache: PagedCache, batch: Batch, target: Target
) -> tuple[Float[Array, "spans width heads dim"], PagedCache]:
    (spans, width, all_heads, dim), dtype, layout = heads.vectors.shape, heads.vectors.dtype, cache.layout
    kv_heads, query_heads, tile = layout.kv_heads, all_heads - 2 * layout.kv_heads, (4, dim)
    query_blocks, kv_blocks, pairs = -(-query_heads // 4), -(-kv_heads // 4), heads.pairs(dim)
    if not pairs:  # a kernel takes no empty array
        heads = Heads(heads.vectors, *jnp.zeros((2, spans, width, 1)))

    def ingest_heads(heads: Ref, cos: Ref, sin: Ref, records: Ref, tokens: Ref, pool: Ref, *rest: Ref) -> None:
        *gains, queries = rest
        keeping, gains = (gains[:3], gains[3:]) if cache.kept else ([], gains)
        span, row, block = (lax.axis_index(name) for name in ("span", "row", "block"))
        channel = rows.iota(tile, 1)
        target.follow_previous_launch()
        record, token = records[span, row], tokens[span, row]

        def load(first: int, count: int, block: Array, channel: Array = channel) -> Float32[Array, "4 dim"]:
            head = first + jnp.minimum(4 * block + rows.iota(tile, 0), count - 1)
            return memory.gather(heads.at[span, row], head * dim + channel, rows.LAYOUT).astype(jnp.float32)

        def angle(table: Ref, other: Array, unturned: float) -> Float32[Array, "4 dim"]:
            pair = jnp.minimum(channel, other)
            if 2 * pairs == dim:
                return memory.gather(table.at[span, row], pair, rows.LAYOUT)
            turns = channel < 2 * pairs
            return jnp.where(
                turns, memory.gather(table.at[span, row], jnp.where(turns, pair, 0), rows.LAYOUT), unturned
            )

        def turned(first: int, count: int, block: Array, gain: Ref | None) -> Float[Array, "4 dim"]:
            low = channel < pairs
            other = jnp.where(low, channel + pairs, channel - pairs)
            x, y = (load(first, count, block, at) for at in (channel, other))
            c, s = angle(cos, other, 1.0), angle(sin, other, 0.0)
            if norm:
                unit = lax.rsqrt(rows.reduce_runs(x * x, dim, lax.add) / dim + norm.eps)
                x, y = (v * (unit * memory.gather(gain, at, rows.LAYOUT)) for v, at in ((x, channel), (y, other)))
            return (x * c + y * jnp.where(low, -s, s)).astype(dtype)

        def store(number: int, x: Array, block: Array) -> None:
            side = layout.sides[number]
            # The pool is addressed from this token's record of the first head, so that offsets stay small.
            head, per_page = 4 * block + rows.iota(tile, 0), layout.page_size // RECORD
            page, within = lax.div(record, per_page), lax.rem(record, per_page)
            start = (head * per_page + within) * layout.record_words
            pl.when(record >= 0)(
                lambda: store_side(side, x.astype(jnp.float32), pool.at[page], start, token, head < kv_heads, target)
            )
            if keeping:
                slots, cells, slot_words = keeping
                cell, words = cells[span, row], _kept_words(side, x.astype(jnp.float32))
                place = slot_words.at[slots[span], cell, number]
                pl.when(cell < slot_words.shape[1])(
                    lambda: memory.scatter(place, head * dim + channel, words, head < kv_heads, rows.LAYOUT)
                )

        @pl.when(block < query_blocks)
        def _() -> None:
            head, q = 4 * block + rows.iota(tile, 0), turned(0, query_heads, block, gains[0] if gains else None)
            memory.scatter(queries.at[span, row], head * dim + channel, q, head < query_heads, rows.LAYOUT)

        key_block, value_block = block - query_blocks, block - query_blocks - kv_blocks

        @pl.when((key_block >= 0) & (value_block < 0))
        def _() -> None:
            store(0, turned(query_heads, kv_heads, key_block, gains[1] if gains else None), key_block)

        @pl.when(value_block >= 0)
        def _() -> None:
            store(1, load(query_heads + kv_heads, kv_heads, value_block), value_block)

    pool = jax.new_ref(cache.words)
    page, record, token = cache.slots(batch, width)
    records = jnp.where(page < len(cache.words), page * (layout.page_size // RECORD) + record, -1)
    keeping = _kept_places(cache.kept, batch, width) if cache.kept else ()
    queries = plgpu.kernel(
        ingest_heads,
        out_type=jax.ShapeDtypeStruct((spans, width, query_heads, dim), dtype),
        grid=(width, query_blocks + 2 * kv_blocks, spans),
        grid_names=("row", "block", "span"),
        compiler_params=sync.PARAMS.replace(approx_math=False),
    )(*heads, records, token, pool, *keeping, *jax.tree.leaves(norm))
    own = cache.kept
    if own and keeping:
        words = jax.freeze(keeping[-1])
        own = kept.Kept(words, own.format) if own.fits(batch, width) else own.append(words, batch)
    return queries, PagedCache(jax.freeze(pool), layout, own)


def _kept_places(own: kept.Kept, batch: Batch, width: int) -> tuple[Ref, ...]:
    """Each span's slot, each row's cell, and the words of those. Rows too many for the rings get new ones."""
    if own.fits(batch, width):
        return *own.places(batch, width), jax.new_ref(own.words)
    spans = len(batch.rows)
    words = jnp.zeros((spans, width, *own.words.shape[2:]), jnp.uint16)
    return jnp.arange(spans), jnp.tile(jnp.arange(width), (spans, 1)), jax.new_ref(words)


def _kept_words(side: Side, x: Float32[Array, "4 dim"]) -> UInt16[Array, "4 dim"]:
    return kept.to_words(rows.hadamard(x) if side.codec.transform else x)


def store_side(
    side: Side,
    x: Float32[Array, "4 dim"],
    page: Ref,
    start: Int32[Array, "4 dim"],
    token: Int32[Array, ""],
    live: Bool[Array, "4 dim"],
    target: Target,
) -> None:
    """`Side.encode`, stored at `Side.offsets`: the first channel of each word or group writes it."""
    codec, channel, group = side.codec, rows.iota(x.shape, 1), side.codec.group_size(side.dim)
    codes, scales = groupwise.groupwise(codec.encode, rows.hadamard(x) if codec.transform else x, group, target)
    codes, run = codes.astype(jnp.uint32), lax.div(channel, STRIP)
    strip, plane = lax.div(run, planes(codec.bits)), lax.rem(run, planes(codec.bits))
    codes <<= (plane * codec.bits).astype(jnp.uint32)
    for stage in range(planes(codec.bits).bit_length() - 1):
        codes |= rows.partner(codes, STRIP << stage)
    for part, words in enumerate([codes >> 16, codes] if codec.bits == 32 else [codes]):
        index = (strip * (2 if codec.bits == 32 else 1) + part) * RECORD + token
        offset = start + side.codes_at + index * STRIP + lax.rem(channel, STRIP)
        memory.scatter(page, offset, words.astype(jnp.uint16), live & (plane == 0), rows.LAYOUT)
    if scales is not None:
        offset = start + side.scales_at + lax.div(channel, group) * RECORD + token
        words = lax.bitcast_convert_type(scales.astype(jnp.float16), jnp.uint16)
        memory.scatter(page, offset, words, live & (lax.rem(channel, group) == 0), rows.LAYOUT)
