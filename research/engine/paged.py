"""The context that layers run in during a step: attention goes through the pages, and GDN through its states.

XLA picks its loops, and so its rounding, by shape, and one last bit can flip a quantized code. So on the reference
route everything runs in loops over tiles of one fixed shape, and a row's bits do not depend on the batch around it.
The compiler must not see through those loops: their trip counts are data, and their arrays always have room for a
second tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from models.config import AttentionConfig, GdnConfig, MlaConfig
from models.context import Queries
from pallas_kernels.attention import Attention, AttentionCall, Batch, HeadNorm, Heads, PagedCache
from pallas_kernels.gdn import Gdn, GdnBatch, GdnInputs, GdnParams, GdnState
from pallas_kernels.matmul import Matmul
from research.engine.batch import SPAN_ROWS

type Mixer = Attention | Gdn
"""The operation behind one layer's mixer."""
type _Carry = tuple[Queries, PagedCache, Heads]


@dataclass(frozen=True)
class Paged:
    batch: Batch | GdnBatch
    width: int
    mixer: Mixer
    matmul: Matmul
    causal: bool = True

    @property
    def positions(self) -> Int[Array, "spans width"]:
        return self.batch.starts[:, None] + jnp.arange(self.width)

    @property
    def live(self) -> Bool[Array, "spans width"]:
        return jnp.arange(self.width) < self.batch.rows[:, None]

    def rowwise[T](self, function: Callable[..., T], *arrays: Array | Heads) -> T:
        return function(*arrays)

    def attend(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: PagedCache
    ) -> tuple[Queries, PagedCache]:
        assert isinstance(self.mixer, Attention) and isinstance(self.batch, Batch)
        q, cache = self.mixer.ingest(heads, norm, state, self.batch)
        out = self.mixer(q, cache, self.batch, scale=config.scale, window=config.window, causal=self.causal)
        return out, cache.settled()

    def append(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: PagedCache
    ) -> PagedCache:
        assert isinstance(self.mixer, Attention) and isinstance(self.batch, Batch)
        return self.mixer.ingest(heads, norm, state, self.batch)[1].settled()

    def recur(
        self, config: GdnConfig, params: GdnParams, inputs: GdnInputs, state: GdnState
    ) -> tuple[Float[Array, "spans width outputs"], Any]:
        assert isinstance(self.mixer, Gdn) and isinstance(self.batch, GdnBatch)
        return self.mixer(params, inputs, state, self.batch)


class Invariant(Paged):
    """The same, 16 rows at a time, as GDN's reference works of itself. The spans of one sequence must come in order."""

    def rowwise[T](self, function: Callable[..., T], *arrays: Array | Heads) -> T:
        return in_tiles(function, self.live, arrays, self.matmul.reference_rows)

    def attend(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: PagedCache
    ) -> tuple[Queries, PagedCache]:
        assert isinstance(self.mixer, Attention)
        call = AttentionCall(state.layout, config.heads, self.width, config.window, self.causal)
        if self.mixer.own_for(call):  # It gets the batch as it would on a GPU.
            return super().attend(config, heads, norm, state)
        count, built_in = len(heads.vectors), replace(self.mixer, own=None)
        room = max(count, 2)
        rows = jax.tree.map(lambda x: _pad(x, room, SPAN_ROWS), heads)
        spans = jax.tree.map(lambda x: _pad(x, room), self.batch)

        def one_span(i: Int[Array, ""], carry: _Carry) -> _Carry:
            out, cache, heads = carry
            context = Paged(_slice(spans, i, 1), SPAN_ROWS, built_in, self.matmul, self.causal)
            part, cache = context.attend(config, heads, norm, cache)
            # Fused with the slice of its span, RoPE can round by the batch's size. So it is cut a turn early.
            return _update(out, part, i), cache, _slice(rows, i + 1, 1)

        empty = jnp.zeros_like(rows.vectors[:, :, : config.heads, : state.layout.value_dim])
        out, cache, _ = lax.fori_loop(0, _tiles(self.batch.rows > 0, 1), one_span, (empty, state, _slice(rows, 0, 1)))
        return out[:count, : self.width], cache

    def append(
        self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: PagedCache
    ) -> PagedCache:
        return self.attend(config, heads, norm, state)[1]  # XLA drops the attention, whose result is unused.


def context_for(batch: Batch | GdnBatch, width: int, mixer: Mixer, matmul: Matmul, causal: bool = True) -> Paged:
    return (Invariant if mixer.route == "reference" else Paged)(batch, width, mixer, matmul, causal)


def in_tiles[T](function: Callable[..., T], live: Bool[Array, "*rows"], arguments: tuple, tile: int = SPAN_ROWS) -> T:
    """Applies a row-wise function to `tile` rows at a time, as far as the last live row. Later tiles give zeros."""
    room = max(-(-live.size // tile), 2) * tile
    flat = jax.tree.map(lambda x: _pad(x.reshape(live.size, *x.shape[live.ndim :]), room), arguments)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    shapes = jax.eval_shape(lambda: function(*_slice(flat, 0, tile)))

    def one_tile(i: Int[Array, ""], out: T) -> T:
        return _update(out, function(*_slice(flat, i * tile, tile)), i * tile)

    empty = jax.tree.map(lambda x: jnp.zeros((room, *x.shape[1:]), x.dtype), shapes)
    out = lax.fori_loop(0, _tiles(live.ravel(), tile), one_tile, empty)
    return jax.tree.map(lambda x: x[: live.size].reshape(*live.shape, *x.shape[1:]), out)


def _tiles(live: Bool[Array, " rows"], tile: int) -> Int[Array, ""]:
    return jnp.max(jnp.arange(len(live)) // tile + 1, where=live, initial=0)


def _pad(x: Array, *leading: int) -> Array:
    shape = (*leading, *x.shape[len(leading) :])
    return jnp.pad(x, [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)])


def _slice[T](tree: T, start: Int[Array, ""] | int, size: int) -> T:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), tree)


def _update[T](tree: T, parts: T, start: Int[Array, ""]) -> T:
    return jax.tree.map(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0), tree, parts)
