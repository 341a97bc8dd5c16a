"""Paged decode and verify attention for Hopper, in Mosaic GPU: plan the work, compute partial results, merge."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import PagedCache, PageLayout
from pallas_kernels.attention.hopper.merge import merge
from pallas_kernels.attention.hopper.partials import partials
from pallas_kernels.attention.hopper.plan import plan
from pallas_kernels.attention.hopper.shape import Shape, max_columns
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.formats import Hadamard

HEAD_DIMS = (64, 96, 128, 256)


def check(layout: PageLayout, heads: int, tiles: Tiles) -> None:
    dim, group = layout.head_dim, heads // layout.kv_heads
    if dim not in HEAD_DIMS:
        raise InputError(f"route 'hopper' has no head dim {dim}; choose from {HEAD_DIMS}, or route=reference")
    if group > max_columns(dim):
        raise InputError(f"route 'hopper' serves up to {max_columns(dim)} query heads per KV head, not {group}")
    for codec in (layout.format.key, layout.format.value):
        if codec.group_size(dim) % 8:
            raise InputError(f"route 'hopper' needs scale groups of 8, 16, 24... channels, not {codec.group_size(dim)}")
    Shape.tuned(layout, group, 1, tiles)


@functools.partial(jax.jit, static_argnames=("scale", "window", "tiles"))
def attend(
    q: Float[Array, "spans width heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    tiles: Tiles,
) -> Float[Array, "spans width heads dim"]:
    (spans, width, heads, dim), dtype, layout = q.shape, q.dtype, cache.layout
    group = heads // layout.kv_heads
    # The kernels rotate by Hadamard themselves; XLA applies any other transform.
    before, after = (
        None if isinstance(t, Hadamard) else t for t in (layout.format.key.transform, layout.format.value.transform)
    )
    q = before.match(q) if before else q

    pieces = -(-width // (max_columns(dim) // group))
    q, batch = _narrow(q, batch, pieces)
    shape = Shape.tuned(layout, group, q.shape[1], tiles)
    # The plan depends on the batch alone, so XLA computes it once for all the layers of a step.
    work = plan(
        batch, kv_heads=layout.kv_heads, block=shape.block, workers=shape.workers, window=window, split=tiles.split
    )
    parts = partials(q, cache, batch.tables, work, shape=shape, scale=scale, window=window)
    out = merge(parts, work.units, jax.ShapeDtypeStruct(q.shape, jnp.float32 if after else dtype), shape=shape)
    out = out.reshape(spans, -1, heads, dim)[:, :width]
    return after.undo(out).astype(dtype) if after else out


def _narrow(q: Float[Array, "spans width heads dim"], batch: Batch, pieces: int) -> tuple[Array, Batch]:
    """Cuts each span into equal pieces, whose rows fit a warpgroup's registers."""
    if pieces == 1:
        return q, batch
    spans, width, *rest = q.shape
    narrow = -(-width // pieces)
    q = jnp.pad(q, [(0, 0), (0, pieces * narrow - width), (0, 0), (0, 0)]).reshape(spans * pieces, narrow, *rest)
    ahead = narrow * jnp.arange(pieces)
    starts, rows = batch.starts[:, None] + ahead, jnp.clip(batch.rows[:, None] - ahead, 0, narrow)
    return q, Batch(jnp.repeat(batch.tables, pieces, axis=0), starts.ravel(), rows.ravel())
