"""Paged attention for Hopper, in Mosaic GPU. Decode and verify: plan, partial results, merge. Prefill: one kernel."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import Batch, at_width
from pallas_kernels.attention.cache import PagedCache, PageLayout, Side
from pallas_kernels.attention.hopper import latent, prefill
from pallas_kernels.attention.hopper.merge import merge
from pallas_kernels.attention.hopper.partials import partials
from pallas_kernels.attention.hopper.plan import plan
from pallas_kernels.attention.hopper.products import Whole
from pallas_kernels.attention.hopper.shape import Shape, max_columns
from pallas_kernels.attention.hopper.sliced import Sliced
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FloatBits, Hadamard, Transform

HEAD_DIMS = (64, 96, 128, 256)


def check(layout: PageLayout, heads: int, tiles: Tiles) -> None:
    dim, group = layout.head_dim, heads // layout.kv_heads
    if layout.latent:
        latent.check(layout)
    elif dim not in HEAD_DIMS:
        raise InputError(f"route 'hopper' has no head dim {dim}; choose from {HEAD_DIMS}, or route=reference")
    if group > _most_columns(layout):
        raise InputError(f"route 'hopper' serves up to {_most_columns(layout)} query heads per KV head, not {group}")
    for codec, dim, *_ in layout.sides:
        if codec.bits > 8 and (codec.scaled or not isinstance(codec.widen, FloatBits)):
            raise InputError(f"route 'hopper' reads {codec.bits}-bit codes only as plain floats; use route=reference")
        if codec.group_size(dim) % 8:
            raise InputError(f"route 'hopper' needs scale groups of 8, 16, 24... channels, not {codec.group_size(dim)}")
    _tuned(layout, group, 1, tiles)


@functools.partial(jax.jit, static_argnames=("scale", "window", "causal", "tiles"))
def attend(
    q: Float[Array, "spans width heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    causal: bool,
    tiles: Tiles,
) -> Float[Array, "spans width heads value_dim"]:
    (_, width, heads, _), dtype, layout = q.shape, q.dtype, cache.layout
    group = heads // layout.kv_heads

    def split(q: Array, batch: Batch) -> Array:
        shape = _tuned(layout, group, q.shape[1], tiles)
        # The plan depends on the batch alone, so XLA computes it once for all the layers of a step.
        work = plan(
            batch, kv_heads=layout.kv_heads, block=shape.block, workers=shape.workers, window=window, split=tiles.split
        )
        dim = latent.merged_channels(shape, len(q)) if layout.latent else layout.head_dim
        products = Sliced(dim) if layout.latent else Whole()
        parts = partials(
            q, cache, batch.tables, work, shape=shape, products=products, scale=scale, window=window, causal=causal
        )
        runs = layout.value_dim // dim
        like = jax.ShapeDtypeStruct((*q.shape[:2], heads * runs, dim), q.dtype)
        out = merge(parts, work.units, like, shape=dataclasses.replace(shape, group=group * runs))
        return out.reshape(*q.shape[:3], layout.value_dim)

    after = _left_to_xla(layout.sides[1])
    if any(map(_left_to_xla, layout.sides)):
        parts = ((_left_to_xla(side), x) for side, x in layout.key_parts(q))
        q = jnp.concatenate([before.match(x) if before else x.astype(jnp.float32) for before, x in parts], -1)
    if prefill.serves(layout, width):
        out = at_width(
            prefill.WIDTH, lambda q, batch: prefill.prefill(q, cache, batch, scale=scale, window=window), q, batch
        )
    else:  # in equal pieces whose rows fit a warpgroup's registers
        pieces = -(-width // (_most_columns(layout) // group))
        out = at_width(-(-width // pieces), split, q, batch, causal)
    return (after.undo(out) if after else out).astype(dtype)


def _tuned(layout: PageLayout, group: int, width: int, tiles: Tiles) -> Shape:
    return (latent.tuned if layout.latent else Shape.tuned)(layout, group, width, tiles)


def _most_columns(layout: PageLayout) -> int:
    return latent.MAX_COLUMNS if layout.latent else max_columns(layout.head_dim)


def _left_to_xla(side: Side) -> Transform | None:
    """The kernels rotate by Hadamard themselves; XLA applies any other transform."""
    return None if isinstance(side.codec.transform, Hadamard) else side.codec.transform
