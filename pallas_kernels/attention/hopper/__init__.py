"""Paged attention for Hopper, in Mosaic GPU. Decode and verify: plan, partial results, merge. Prefill: one kernel."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import Batch, at_width
from pallas_kernels.attention.cache import PagedCache, PageLayout
from pallas_kernels.attention.hopper import prefill
from pallas_kernels.attention.hopper.merge import merge
from pallas_kernels.attention.hopper.partials import partials
from pallas_kernels.attention.hopper.plan import plan
from pallas_kernels.attention.hopper.shape import Shape, max_columns
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FloatBits, Hadamard

HEAD_DIMS = (64, 96, 128, 256)


def check(layout: PageLayout, heads: int, tiles: Tiles) -> None:
    dim, group = layout.head_dim, heads // layout.kv_heads
    if layout.latent:
        raise InputError("route 'hopper' has no kernel for a latent cache; use route=reference")
    if dim not in HEAD_DIMS:
        raise InputError(f"route 'hopper' has no head dim {dim}; choose from {HEAD_DIMS}, or route=reference")
    if group > max_columns(dim):
        raise InputError(f"route 'hopper' serves up to {max_columns(dim)} query heads per KV head, not {group}")
    for codec in (layout.format.key, layout.format.value):
        if codec.bits > 8 and (codec.scaled or not isinstance(codec.widen, FloatBits)):
            raise InputError(f"route 'hopper' reads {codec.bits}-bit codes only as plain floats; use route=reference")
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
    (_, width, heads, dim), dtype, layout = q.shape, q.dtype, cache.layout
    group = heads // layout.kv_heads

    def split(q: Array, batch: Batch) -> Array:
        shape = Shape.tuned(layout, group, q.shape[1], tiles)
        # The plan depends on the batch alone, so XLA computes it once for all the layers of a step.
        work = plan(
            batch, kv_heads=layout.kv_heads, block=shape.block, workers=shape.workers, window=window, split=tiles.split
        )
        parts = partials(q, cache, batch.tables, work, shape=shape, scale=scale, window=window)
        return merge(parts, work.units, jax.ShapeDtypeStruct(q.shape, q.dtype), shape=shape)

    # The kernels rotate by Hadamard themselves; XLA applies any other transform.
    before, after = (
        None if isinstance(side.codec.transform, Hadamard) else side.codec.transform for side in layout.sides
    )
    q = before.match(q) if before else q.astype(jnp.float32 if after else dtype)
    if prefill.serves(layout, width):
        out = at_width(
            prefill.WIDTH, lambda q, batch: prefill.prefill(q, cache, batch, scale=scale, window=window), q, batch
        )
    else:  # in equal pieces whose rows fit a warpgroup's registers
        pieces = -(-width // (max_columns(dim) // group))
        out = at_width(-(-width // pieces), split, q, batch)
    return (after.undo(out) if after else out).astype(dtype)
