"""Paged attention in plain XLA, for any backend.

A row's bits depend on nothing but its query and the keys that it sees: every span is computed as 16 rows, over
blocks of keys at absolute positions, whatever the batch or the page size.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch, at_width
from pallas_kernels.attention.cache import RECORD, PagedCache

_BLOCK = 128
_MASKED = -1e30  # finite, so that a row that sees nothing yet gives no NaN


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
    def spans(q: Array, batch: Batch) -> Array:
        return lax.map(lambda span: _attend_span(cache, *span, scale=scale, window=window, causal=causal), (q, *batch))

    return at_width(VERIFY_WIDTH, spans, q.astype(jnp.float32), batch).astype(q.dtype)


def _attend_span(
    cache: PagedCache,
    q: Float32[Array, "16 heads dim"],
    table: Int32[Array, " pages"],
    start: Int32[Array, ""],
    rows: Int32[Array, ""],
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

    def add_block(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, peak, total = carry
        position = block * _BLOCK + jnp.arange(_BLOCK)
        keys, values = cache.read(table, jnp.clip(position[::RECORD], first, end - 1) // RECORD)
        values = jnp.where(((position >= first) & (position < end))[:, None], values, 0)  # the rest may be NaN
        behind = start + row - position
        written, distance = (behind >= 0, behind) if causal else (position < end, jnp.abs(behind))
        visible = written & (row < rows) & (distance < window if window else True)

        scores = jnp.where(visible, scale * jnp.einsum("hrd,htd->hrt", q, keys, precision="highest"), _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.where(visible, jnp.exp(scores - new_peak), 0)
        out = out * decay + jnp.einsum("hrt,htd->hrd", weights, values, precision="highest")
        return out, new_peak, total * decay + weights.sum(-1, keepdims=True)

    zero = jnp.zeros_like(q[..., :1])
    out, _, total = lax.fori_loop(
        first // _BLOCK, -(-end // _BLOCK), add_block, (jnp.zeros_like(q[..., :dim]), zero + _MASKED, zero)
    )
    out = (out / jnp.maximum(total, 1)).reshape(kv_heads, VERIFY_WIDTH, -1, dim).swapaxes(0, 1).reshape(*shape[:2], dim)
    return format.value.transform.undo(out) if format.value.transform else out
