"""The context that layers run in during a step: attention goes through the pages."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from models.config import AttentionConfig
from models.context import Keys, Queries
from pallas_kernels.attention import Attention, Batch, PagedCache, append

TILE_ROWS = 16


@dataclass(frozen=True)
class Paged:
    batch: Batch
    width: int
    attention: Attention

    @property
    def positions(self) -> Int[Array, "spans width"]:
        return self.batch.starts[:, None] + jnp.arange(self.width)

    def rowwise[T](self, function: Callable[..., T], *arrays: Array) -> T:
        if self.attention.route != "reference":
            return function(*arrays)
        return in_tiles(function, jnp.arange(self.width) < self.batch.rows[:, None], arrays)

    def attend(
        self, config: AttentionConfig, q: Queries, k: Keys, v: Keys, state: PagedCache
    ) -> tuple[Queries, PagedCache]:
        cache = append(state, k, v, self.batch)
        return self.attention(q, cache, self.batch, scale=config.scale, window=config.window), cache


def in_tiles[T](function: Callable[..., T], live: Bool[Array, "*rows"], arguments: tuple, tile: int = TILE_ROWS) -> T:
    """Applies a row-wise function to `tile` rows at a time, as far as the last live row. Later tiles give zeros.

    XLA picks its loops, and so its rounding, by shape. Here every row goes through the same code whatever the
    batch's shape. To keep it so, the compiler must not see through the loop: the trip count is data, and the arrays
    always have room for a second tile.
    """
    rows = live.size
    padded = max(-(-rows // tile), 2) * tile

    def flatten(x: Array) -> Array:
        x = x.reshape(rows, *x.shape[live.ndim :])
        return jnp.pad(x, [(0, padded - rows)] + [(0, 0)] * (x.ndim - 1))

    flat = jax.tree.map(flatten, arguments)

    @jax.jit
    def one_tile(start: Int[Array, ""]) -> T:
        return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, tile), flat))

    def body(i: Int[Array, ""], out: T) -> T:
        start = jnp.int32(i * tile)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0), out, one_tile(start)
        )

    empty = jax.tree.map(lambda x: jnp.zeros((padded, *x.shape[1:]), x.dtype), one_tile.eval_shape(jnp.int32(0)))
    tiles = jnp.max(jnp.arange(rows) // tile + 1, where=live.ravel(), initial=0)
    out = lax.fori_loop(0, tiles, body, empty)
    return jax.tree.map(lambda x: x[:rows].reshape(*live.shape, *x.shape[1:]), out)
