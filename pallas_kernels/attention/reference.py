"""Paged attention in plain XLA, for any backend.

A row's bits depend on nothing but its query and the keys that it sees: every span is computed as 16 rows, over
blocks of keys at absolute positions, whatever the batch or the page size. Its 16-bit tokens follow, counted from the
row itself.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.attention import kept
from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch, at_width
from pallas_kernels.attention.cache import RECORD, PagedCache

_BLOCK, _KEPT_BLOCK = 128, 40
_MASKED = -1e30  # finite, so that a row that sees nothing yet gives no NaN

type _Softmax = tuple[Array, Array, Array]
"""For each KV head and query row: the weighted values, the largest score, and the sum of the weights."""


@functools.partial(jax.jit, static_argnames=("scale", "window", "causal"))
def attend(
    q: Float[Array, "spans width heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: int | None,
    causal: bool = True,
) -> Float[Array, "spans width heads value_dim"]:
    cells, batch = cache.kept.readable(batch, q.shape[1], causal) if cache.kept else (None, batch)
    one = functools.partial(_attend_span, cache, cells, scale=scale, window=window, causal=causal)

    def spans(q: Array, batch: Batch) -> Array:
        return lax.map(lambda span: one(*span), (q, *batch))

    return at_width(VERIFY_WIDTH, spans, q.astype(jnp.float32), batch).astype(q.dtype)


def _attend_span(
    cache: PagedCache,
    cells: kept.Cells | None,
    q: Float32[Array, "16 heads dim"],
    table: Int32[Array, " pages"],
    start: Int32[Array, ""],
    rows: Int32[Array, ""],
    slot: Int32[Array, ""] | None,
    *,
    scale: float,
    window: int | None,
    causal: bool,
) -> Float32[Array, "16 heads value_dim"]:
    format, kv_heads, dim, shape = cache.layout.format, cache.layout.kv_heads, cache.layout.value_dim, q.shape
    parts = [side.codec.transform.match(x) if side.codec.transform else x for side, x in cache.layout.key_parts(q)]
    q = jnp.concatenate(parts, -1)
    q = q.reshape(VERIFY_WIDTH, kv_heads, -1, shape[-1]).swapaxes(0, 1).reshape(kv_heads, -1, shape[-1])
    row = jnp.repeat(jnp.arange(VERIFY_WIDTH), shape[1] // kv_heads)[:, None]
    first = jnp.maximum(start - window + 1, 0) if window else 0
    end = jnp.where(rows > 0, start + rows, 0)

    def add_block(block: Array, carry: _Softmax) -> _Softmax:
        position = block * _BLOCK + jnp.arange(_BLOCK)
        keys, values = cache.read(table, jnp.clip(position[::RECORD], first, end - 1) // RECORD)
        values = jnp.where(((position >= first) & (position < end))[:, None], values, 0)  # the rest may be NaN
        behind = start + row - position
        written, distance = (behind >= 0, behind) if causal else (position < end, jnp.abs(behind))
        visible = written & (row < rows) & (distance < window if window else True)
        if cells is not None:
            visible &= (position >= format.sink) & (behind >= format.recent)
        scores = scale * jnp.einsum("hrd,htd->hrt", q, keys, precision="highest")
        return _add(carry, scores, visible, lambda w: jnp.einsum("hrt,htd->hrd", w, values, precision="highest"))

    def add_kept(block: Array, carry: _Softmax) -> _Softmax:
        assert cells is not None
        own, number = jnp.arange(VERIFY_WIDTH)[:, None], block * _KEPT_BLOCK + jnp.arange(_KEPT_BLOCK)
        position, visible = kept.seen_by(start + own, number, format, window)
        visible &= own < rows
        tokens = kept.from_words(cells[slot, kept.cell_of(position, format.sink, cells.shape[1])])
        keys, values = jnp.moveaxis(jnp.where(visible[..., None, None, None], tokens, 0), 2, 0)

        def product(formula: str, x: Array, y: Array) -> Array:
            """Each row has tokens of its own."""
            x = x.reshape(kv_heads, VERIFY_WIDTH, -1, x.shape[-1])
            return jnp.einsum(formula, x, y, precision="highest").reshape(*q.shape[:2], -1)

        scores = scale * product("hrgd,rthd->hrgt", q, keys)
        return _add(carry, scores, visible[row[:, 0]], lambda w: product("hrgt,rthd->hrgd", w, values))

    zero = jnp.zeros_like(q[..., :1])
    state = lax.fori_loop(
        first // _BLOCK, -(-end // _BLOCK), add_block, (jnp.zeros_like(q[..., :dim]), zero + _MASKED, zero)
    )
    if cells is not None:
        state = lax.fori_loop(
            0, jnp.where(rows > 0, -(-(format.sink + format.recent) // _KEPT_BLOCK), 0), add_kept, state
        )
    out, _, total = state
    out = (out / jnp.maximum(total, 1)).reshape(kv_heads, VERIFY_WIDTH, -1, dim).swapaxes(0, 1).reshape(*shape[:2], dim)
    return format.value.transform.undo(out) if format.value.transform else out


def _add(
    state: _Softmax,
    scores: Float32[Array, "kv_heads rows tokens"],
    visible: Bool[Array, "rows tokens"],
    mix: Callable[[Array], Array],
) -> _Softmax:
    """`mix` sums the tokens' values by their weights."""
    (out, peak, total), scores = state, jnp.where(visible, scores, _MASKED)
    new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
    decay, weights = jnp.exp(peak - new_peak), jnp.where(visible, jnp.exp(scores - new_peak), 0)
    return out * decay + mix(weights), new_peak, total * decay + weights.sum(-1, keepdims=True)
