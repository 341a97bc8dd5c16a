"""Paged attention for Hopper, in Mosaic GPU. Decode and verify: plan, partial results, merge. Prefill: one kernel."""

import functools

import jax
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import PagedCache, PageLayout
from pallas_kernels.attention.hopper import prefill
from pallas_kernels.attention.mgpu import latent, prompts, split
from pallas_kernels.attention.mgpu.products import Whole
from pallas_kernels.attention.mgpu.shape import Shape
from pallas_kernels.attention.mgpu.sliced import Sliced
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.mosaic.target import HOPPER


def check(layout: PageLayout, heads: int, tiles: Tiles) -> None:
    if tiles.copy == "async":
        raise InputError("route 'hopper' has only bulk copies; use route=portable for copy=async")
    split.check("hopper", layout, heads // layout.kv_heads)
    _tuned(layout, tiles, heads // layout.kv_heads, 1)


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
    def kernels(q: Array) -> Array:
        if prefill.serves(cache.layout, q.shape[1]):
            return prompts.attend(prefill.prefill, prefill.WIDTH, HOPPER, q, cache, batch, scale=scale, window=window)
        tuned, kinds = functools.partial(_tuned, cache.layout, tiles), (Whole, Sliced)
        return split.attend(
            q, cache, batch, tuned=tuned, kinds=kinds, scale=scale, window=window, causal=causal, split=tiles.split
        )

    return split.with_transforms(cache.layout, kernels, q)


def _tuned(layout: PageLayout, tiles: Tiles, group: int, width: int) -> Shape:
    return (latent.tuned if layout.latent else Shape.tuned)(layout, group, width, tiles)
