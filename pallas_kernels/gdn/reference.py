"""The operation on a batch and its state in plain XLA, for any backend.

A row's bits depend only on its sequence. Every row is computed at its own place in a chunk of 16 absolute positions,
and all arithmetic is inside a conditional whose operands have one shape, whatever the batch, so XLA compiles it one
way. A float16 matrix is rounded after each chunk of prefill and each other token, so the same holds for it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gdn.operands import GdnBatch, GdnInputs, GdnParams, GdnShape
from pallas_kernels.gdn.recurrence import Matrix, Tokens, delta_step, gated_norm, prepare
from pallas_kernels.gdn.state import CHUNK, GdnState

_einsum = functools.partial(jnp.einsum, precision="highest")


@functools.partial(jax.jit, static_argnums=0)
def run(
    shape: GdnShape, params: GdnParams, inputs: GdnInputs, state: GdnState, batch: GdnBatch
) -> tuple[Float[Array, "spans width outputs"], GdnState]:
    """`batch.prefill` is an array."""
    order = jnp.argsort(batch.rows <= 0, stable=True)

    def one_span(i: Array, carry: tuple[Array, GdnState]) -> tuple[Array, GdnState]:
        (out, state), (own, span) = carry, jax.tree.map(lambda x: x[order[i]], (inputs, batch))
        rows, slot = _span(shape, params, own, state.checkpoint(span.slots), span)
        return out.at[order[i]].set(rows), state.restore(span.slots, slot)

    return lax.fori_loop(0, (batch.rows > 0).sum(), one_span, (jnp.zeros_like(inputs.z, inputs.qkv.dtype), state))


@functools.partial(jax.jit, static_argnums=0)
def preview(
    shape: GdnShape, params: GdnParams, inputs: GdnInputs, state: GdnState, batch: GdnBatch
) -> Float[Array, "spans width outputs"]:
    """The outputs of `run`. `batch.prefill` is an array."""
    order = jnp.argsort(batch.rows <= 0, stable=True)

    def one_span(i: Array, out: Array) -> Array:
        own, span = jax.tree.map(lambda x: x[order[i]], (inputs, batch))
        return out.at[order[i]].set(_span(shape, params, own, state.checkpoint(span.slots), span)[0])

    return lax.fori_loop(0, (batch.rows > 0).sum(), one_span, jnp.zeros_like(inputs.z, inputs.qkv.dtype))


def _span(
    shape: GdnShape, params: GdnParams, inputs: GdnInputs, slot: GdnState, span: GdnBatch
) -> tuple[Float[Array, "width outputs"], GdnState]:
    start, end, width = span.starts, span.starts + span.rows, len(inputs.qkv)
    slot = jax.tree.map(lambda x: jnp.where(start > 0, x, 0), slot)
    history = _from_heads(shape, slot.conv)

    def own(x: Array, positions: Array) -> Array:
        return jnp.where((positions < end)[:, None], x[jnp.clip(positions - start, 0, width - 1)], 0)

    def before_conv(positions: Array) -> Array:
        return jnp.where((positions < start)[:, None], history[positions % shape.taps], own(inputs.qkv, positions))

    def one_chunk(chunk: Array, carry: tuple[Array, GdnState]) -> tuple[Array, GdnState]:
        (out, slot), base = carry, chunk * CHUNK
        positions, low = base + jnp.arange(CHUNK), jnp.maximum(start - base, 0)
        window = before_conv(base + jnp.arange(1 - shape.taps, CHUNK))
        rows = GdnInputs(window, *(own(x, positions) for x in inputs[1:]))
        # A carry that reaches its chunk's end is finished as prefill would, so that a sealed checkpoint steps alike.
        rows, slot = lax.cond(
            span.prefill_flags() | (low == CHUNK),
            functools.partial(_as_chunk, shape),
            functools.partial(_by_token, shape),
            *(params, rows, slot, low, end - base),
        )
        live = (positions >= start) & (positions < end)
        return out.at[jnp.where(live, positions - start, width)].set(rows.astype(out.dtype), mode="drop"), slot

    first, stop = (start - slot.carried[0]) // CHUNK, (end - 1) // CHUNK + 1
    out, slot = lax.fori_loop(first, stop, one_chunk, (jnp.zeros_like(inputs.z, inputs.qkv.dtype), slot))
    latest = end - 1 - (end - 1 - jnp.arange(shape.taps)) % shape.taps
    return out, slot._replace(conv=_to_heads(shape, before_conv(latest)))


def _tokens(shape: GdnShape, params: GdnParams, rows: GdnInputs, slot: GdnState, low: Array, high: Array) -> Tokens:
    """A chunk: the carried rows, the span's own from `low` to `high`, and zeros around them."""
    row, fresh = jnp.arange(CHUNK), prepare(shape, params, rows.qkv, rows.a, rows.b)
    is_own, is_carried = (row >= low) & (row < high), (row >= low - slot.carried[0]) & (row < low)
    carry = (jnp.repeat(slot.keys, shape.group, axis=0), slot.values, slot.log_decays, slot.betas)

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(is_own, new.T, jnp.where(is_carried, old.T, 0)).T

    return jax.tree.map(choose, fresh, Tokens(jnp.zeros_like(fresh.q), *(x.swapaxes(0, 1) for x in carry)))


def _as_chunk(
    shape: GdnShape, params: GdnParams, rows: GdnInputs, slot: GdnState, low: Int32[Array, ""], high: Int32[Array, ""]
) -> tuple[Float32[Array, "16 outputs"], GdnState]:
    tokens: Tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), _tokens(shape, params, rows, slot, low, high))
    matrix, out = _delta_chunk(slot.matrix.astype(jnp.float32), tokens)
    last = high <= CHUNK
    return gated_norm(params, out.swapaxes(0, 1), rows.z), slot._replace(
        matrix=jnp.where(last, slot.matrix, matrix.astype(slot.matrix.dtype)),
        keys=tokens.k[:: shape.group],
        values=tokens.v,
        log_decays=tokens.log_decay,
        betas=tokens.beta,
        carried=jnp.where(last, slot.carried + high - low, 0),
    )


def _by_token(
    shape: GdnShape, params: GdnParams, rows: GdnInputs, slot: GdnState, low: Int32[Array, ""], high: Int32[Array, ""]
) -> tuple[Float32[Array, "16 outputs"], GdnState]:
    tokens = _tokens(shape, params, rows, slot, low, high)

    def one_token(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, out = delta_step(carry[0].astype(jnp.float32), jax.tree.map(lambda x: x[row], tokens))
        return matrix.astype(slot.matrix.dtype), carry[1].at[row].set(out)

    start = slot.matrix, jnp.zeros_like(tokens.v)
    matrix, out = lax.fori_loop(low - slot.carried[0], jnp.minimum(high, CHUNK), one_token, start)
    return gated_norm(params, out, rows.z), slot._replace(matrix=matrix, carried=jnp.zeros_like(slot.carried))


def _delta_chunk(matrix: Matrix, tokens: Tokens) -> tuple[Matrix, Float32[Array, "value_heads 16 value_dim"]]:
    """The chunked delta rule, on tokens with heads first. Every term from a later row is an exact zero."""
    q, k, v, log_decay, beta = tokens
    row, column = jnp.arange(CHUNK)[:, None], jnp.arange(CHUNK)
    # Each stretch is summed for itself: a difference of running sums would lose small decays after a large one.
    stretches = jnp.cumsum(jnp.where(row > column, log_decay[:, :, None], 0), axis=1)
    between = jnp.where(row >= column, jnp.exp(stretches), 0)
    since_start = jnp.exp(jnp.cumsum(log_decay, axis=1))[:, :, None]
    overlap = jnp.where(row > column, beta[:, :, None] * between * _einsum("htk,hjk->htj", k, k), 0)

    def substitute(j: Array, updates: Array) -> Array:
        return updates - overlap[:, :, j, None] * updates[:, j, None]

    errors = beta[:, :, None] * (v - since_start * _einsum("htk,hvk->htv", k, matrix))
    updates = lax.fori_loop(0, CHUNK - 1, substitute, errors)
    out = since_start * _einsum("htk,hvk->htv", q, matrix)
    out += _einsum("htj,hjv->htv", between * _einsum("htk,hjk->htj", q, k), updates)
    return since_start[:, -1:] * matrix + _einsum("htv,htk->hvk", updates, between[:, -1, :, None] * k), out


def _to_heads(shape: GdnShape, rows: Float[Array, "taps channels"]) -> Float[Array, "value_heads taps head_channels"]:
    keys = shape.key_heads * shape.key_dim
    q, k, v = jnp.split(rows, [keys, 2 * keys], axis=1)
    q, k = (jnp.repeat(x.reshape(shape.taps, shape.key_heads, -1), shape.group, axis=1) for x in (q, k))
    return jnp.concatenate([q, k, v.reshape(shape.taps, shape.value_heads, -1)], axis=2).swapaxes(0, 1)


def _from_heads(shape: GdnShape, conv: Float[Array, "value_heads taps head_channels"]) -> Float[Array, "taps channels"]:
    q, k, v = jnp.split(conv.swapaxes(0, 1), [shape.key_dim, 2 * shape.key_dim], axis=2)
    return jnp.concatenate([x.reshape(shape.taps, -1) for x in (q[:, :: shape.group], k[:, :: shape.group], v)], axis=1)
