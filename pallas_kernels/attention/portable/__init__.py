"""Paged attention by `mma`, in 99 KB of shared memory. Decode and verify run `mgpu`'s kernels with its products."""

import functools

import jax
from jaxtyping import Array, Float

from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import PagedCache, PageLayout
from pallas_kernels.attention.mgpu import prompts, split
from pallas_kernels.attention.portable import prefill, shape
from pallas_kernels.attention.portable.products import SlicedByMma, WholeByMma
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.mosaic.target import AMPERE, Target, portable_card, portable_target
from pallas_kernels.routes import Card


def target(tiles: Tiles) -> Target:
    return AMPERE if tiles.copy == "async" else portable_target()


def check(layout: PageLayout, heads: int, tiles: Tiles) -> None:
    card, group = portable_card(), heads // layout.kv_heads
    if tiles.copy == "bulk" and not portable_target().bulk:
        major, minor = card.capability
        raise InputError(f"copy=bulk needs compute capability 9.0, and this card has {major}.{minor}; use copy=async")
    split.check("portable", layout, group)
    shape.tuned(layout, tiles, target(tiles), card, group, 1)


@functools.partial(jax.jit, static_argnames=("scale", "window", "causal", "tiles", "card"))
def attend(
    q: Float[Array, "spans width heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    causal: bool,
    tiles: Tiles,
    card: Card,
) -> Float[Array, "spans width heads value_dim"]:
    def kernels(q: Array) -> Array:
        if prefill.serves(cache.layout, q.shape[1]):
            width = prefill.piece_width(cache.layout)
            return prompts.attend(prefill.prefill, width, target(tiles), q, cache, batch, scale=scale, window=window)
        tuned, kinds = (
            functools.partial(shape.tuned, cache.layout, tiles, target(tiles), card),
            (WholeByMma, SlicedByMma),
        )
        return split.attend(
            q, cache, batch, tuned=tuned, kinds=kinds, scale=scale, window=window, causal=causal, split=tiles.split
        )

    return split.with_transforms(cache.layout, kernels, q)
