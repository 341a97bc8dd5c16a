"""Whole sequences in chunks, as matrix products in plain XLA: the form that training differentiates."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.gdn.operands import GdnInputs, GdnParams, GdnShape, check_operands
from pallas_kernels.gdn.recurrence import Matrix, Tokens, gated_norm, prepare

_CHUNK = 64
_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def gdn_chunked(shape: GdnShape, params: GdnParams, inputs: GdnInputs) -> Float[Array, "spans width outputs"]:
    """Equals `gdn_sequences`. Only the chunks follow one another, and its gradient holds one matrix for each."""
    check_operands(shape, params, inputs)
    width = inputs.qkv.shape[1]
    chunk = min(_CHUNK, width)

    def cut(x: Float32[Array, "width heads *dim"]) -> Float32[Array, "chunks heads chunk *dim"]:
        padded = jnp.pad(x, [(0, -width % chunk)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, chunk, *x.shape[1:]).swapaxes(1, 2)

    def sequence(inputs: GdnInputs) -> Float32[Array, "width outputs"]:
        tokens = prepare(shape, params, jnp.pad(inputs.qkv, [(shape.taps - 1, 0), (0, 0)]), inputs.a, inputs.b)
        out = _delta_rule(Tokens(*map(cut, tokens))).swapaxes(1, 2)
        return gated_norm(params, out.reshape(-1, *out.shape[2:])[:width], inputs.z)

    return jax.vmap(sequence)(inputs).astype(inputs.qkv.dtype)


def _delta_rule(tokens: Tokens) -> Float32[Array, "chunks heads chunk value_dim"]:
    """A chunk's updates solve a triangular system, whose right side is linear in the matrix before the chunk."""
    q, k, v, log_decay, beta = tokens
    rows = jnp.arange(q.shape[2])
    # Each stretch's decay is summed on its own. A difference of running sums would lose a weak one after a strong one.
    stretches = jnp.where(rows[:, None] > rows, log_decay[..., None], 0).cumsum(-2)
    between, from_start = jnp.tril(jnp.exp(stretches)), jnp.exp(log_decay.cumsum(-1))[..., None]
    system = beta[..., None] * between * _product(k, k.mT)  # The solver reads only below the diagonal.
    sides = beta[..., None] * jnp.concatenate([v, from_start * k], axis=-1)
    solved = lax.linalg.triangular_solve(system, sides, left_side=True, lower=True, unit_diagonal=True)

    def one_chunk(matrix: Matrix, parts: tuple[Array, ...]) -> tuple[Matrix, tuple[Matrix, Array]]:
        fresh, erased, keys, decay = parts
        updates = fresh - _product(erased, matrix.mT)
        return decay * matrix + _product(updates.mT, keys), (matrix, updates)

    start = jnp.zeros((q.shape[1], v.shape[-1], k.shape[-1]), jnp.float32)
    parts = *jnp.split(solved, [v.shape[-1]], axis=-1), between[:, :, -1, :, None] * k, from_start[:, :, -1:]
    _, (matrices, updates) = lax.scan(one_chunk, start, parts)
    return _product(from_start * q, matrices.mT) + _product(between * _product(q, k.mT), updates)
