"""Decode and verify on either GPU route: plan, partial results, merge."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import Batch, Rows, at_width
from pallas_kernels.attention.cache import PagedCache, PageLayout, Side
from pallas_kernels.attention.mgpu import latent
from pallas_kernels.attention.mgpu.kept import KeptPart, packed_part
from pallas_kernels.attention.mgpu.merge import merge
from pallas_kernels.attention.mgpu.partials import partials
from pallas_kernels.attention.mgpu.plan import plan
from pallas_kernels.attention.mgpu.products import Whole
from pallas_kernels.attention.mgpu.shape import Shape, max_columns
from pallas_kernels.attention.mgpu.sliced import Sliced
from pallas_kernels.errors import InputError
from pallas_kernels.formats import FloatBits, Hadamard, Transform
from pallas_kernels.formats.kivi import MinMax

HEAD_DIMS = (64, 96, 128, 256)


def check(route: str, layout: PageLayout, group: int) -> None:
    if layout.latent:
        latent.check(route, layout)
    elif (dim := layout.head_dim) not in HEAD_DIMS:
        raise InputError(f"route {route!r} has no head dim {dim}; choose from {HEAD_DIMS}, or route=reference")
    if group > _most_columns(layout):
        raise InputError(f"route {route!r} serves up to {_most_columns(layout)} query heads per KV head, not {group}")
    for codec, dim, *_ in layout.sides:
        if isinstance(codec, MinMax):
            raise InputError(
                f"route {route!r} reads no zero points, which {layout.format.name} has; use route=reference"
            )
        if codec.bits > 8 and (codec.scaled or not isinstance(codec.widen, FloatBits)):
            raise InputError(f"route {route!r} reads {codec.bits}-bit codes only as plain floats; use route=reference")
        if codec.scale_dtype != "float16":
            raise InputError(f"route {route!r} reads float16 scales, not {codec.scale_dtype}; use route=reference")
        if (size := codec.group_size(dim)) % 8:
            raise InputError(f"route {route!r} needs scale groups of 8, 16, 24... channels, not {size}")


def attend(
    q: Float[Array, "spans width heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    tuned: Callable[[int, int], Shape],
    kinds: tuple[type[Whole], type[Sliced]],
    scale: float,
    window: int | None,
    causal: bool,
    split: bool,
) -> Float[Array, "spans width heads value_dim"]:
    """`tuned` takes the query heads per KV head and the width. `kinds` are the products of a head and of a latent."""
    (_, width, heads, _), layout = q.shape, cache.layout
    group = heads // layout.kv_heads
    cells, batch = cache.kept.readable(batch, width, causal) if cache.kept else (None, batch)

    def piece(q: Array, batch: Batch) -> Array:
        shape, (packed, reach) = tuned(group, q.shape[1]), packed_part(layout.format, batch, window)
        # The plan depends on the batch alone, so XLA computes it once for all the layers of a step.
        work = plan(
            packed, kv_heads=layout.kv_heads, block=shape.block, workers=shape.workers, window=reach, split=split
        )
        dim = latent.merged_channels(shape, len(q)) if layout.latent else layout.head_dim
        products = kinds[1](dim) if layout.latent else kinds[0]()
        parts = partials(
            q, cache, batch.tables, work, shape=shape, products=products, scale=scale, window=reach, causal=causal
        )
        runs = layout.value_dim // dim
        like = jax.ShapeDtypeStruct((*q.shape[:2], heads * runs, dim), q.dtype)
        own = None if cells is None else KeptPart.of(q, cells, batch, layout.format, scale, window)
        out = merge(parts, work.units, like, shape=dataclasses.replace(shape, group=group * runs), kept=own)
        return out.reshape(*q.shape[:3], layout.value_dim)

    pieces = -(-width // (_most_columns(layout) // group))  # equal ones, whose rows fit a warpgroup's registers
    return at_width(-(-width // pieces), piece, q, batch, causal)


def with_transforms(layout: PageLayout, attend: Callable[[Rows], Rows], q: Rows) -> Rows:
    """The kernels rotate by Hadamard themselves; XLA applies any other transform around them."""
    after, dtype = _left_to_xla(layout.sides[1]), q.dtype
    if any(map(_left_to_xla, layout.sides)):
        parts = ((_left_to_xla(side), x) for side, x in layout.key_parts(q))
        q = jnp.concatenate([before.match(x) if before else x.astype(jnp.float32) for before, x in parts], -1)
    out = attend(q)
    return (after.undo(out) if after else out).astype(dtype)


def _most_columns(layout: PageLayout) -> int:
    return latent.MAX_COLUMNS if layout.latent else max_columns(layout.head_dim)


def _left_to_xla(side: Side) -> Transform | None:
    return None if isinstance(side.codec.transform, Hadamard) else side.codec.transform
