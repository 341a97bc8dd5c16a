"""The operation as its equations, token by token, in float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.gdn.operands import GdnInputs, GdnParams, GdnShape, check_operands

L2_EPS = 1e-6

type Matrix = Float32[Array, "value_heads value_dim key_dim"]


class Tokens(NamedTuple):
    """What the delta rule takes. Queries and keys are repeated for their value heads."""

    q: Float32[Array, "*rows value_heads key_dim"]
    k: Float32[Array, "*rows value_heads key_dim"]
    v: Float32[Array, "*rows value_heads value_dim"]
    log_decay: Float32[Array, "*rows value_heads"]
    beta: Float32[Array, "*rows value_heads"]


def gdn_sequences(shape: GdnShape, params: GdnParams, inputs: GdnInputs) -> Float[Array, "spans width outputs"]:
    """The operation with no state, where each span is a whole sequence. Differentiable."""
    check_operands(shape, params, inputs)

    def sequence(inputs: GdnInputs) -> Float32[Array, "width outputs"]:
        tokens = prepare(shape, params, jnp.pad(inputs.qkv, [(shape.taps - 1, 0), (0, 0)]), inputs.a, inputs.b)
        start = jnp.zeros((shape.value_heads, shape.value_dim, shape.key_dim), jnp.float32)
        return gated_norm(params, lax.scan(delta_step, start, tokens)[1], inputs.z)

    return jax.vmap(sequence)(inputs).astype(inputs.qkv.dtype)


def prepare(
    shape: GdnShape,
    params: GdnParams,
    qkv: Float[Array, "taps-1+rows channels"],
    a: Float[Array, "rows value_heads"],
    b: Float[Array, "rows value_heads"],
) -> Tokens:
    """Convolution, SiLU, norms and gates. `qkv` begins with the rows that come before the first token."""
    conv, a_log, dt_bias, qkv, a, b = (
        x.astype(jnp.float32) for x in (params.conv, params.a_log, params.dt_bias, qkv, a, b)
    )
    rows, keys = len(a), shape.key_heads * shape.key_dim
    mixed = jax.nn.silu(sum(conv[tap] * qkv[tap : tap + rows] for tap in range(shape.taps)))
    q, k, v = jnp.split(mixed, [keys, 2 * keys], axis=1)

    def unit(x: Array) -> Array:
        x = x.reshape(rows, shape.key_heads, shape.key_dim)
        return jnp.repeat(x * lax.rsqrt((x * x).sum(-1, keepdims=True) + L2_EPS), shape.group, axis=1)

    log_decay = -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias)
    v = v.reshape(rows, shape.value_heads, shape.value_dim)
    return Tokens(unit(q) * shape.key_dim**-0.5, unit(k), v, log_decay, jax.nn.sigmoid(b))


def delta_step(matrix: Matrix, token: Tokens) -> tuple[Matrix, Float32[Array, "value_heads value_dim"]]:
    matrix *= jnp.exp(token.log_decay)[:, None, None]
    update = token.beta[:, None] * (token.v - (matrix * token.k[:, None]).sum(-1))
    matrix += update[:, :, None] * token.k[:, None]
    return matrix, (matrix * token.q[:, None]).sum(-1)


def gated_norm(
    params: GdnParams, out: Float32[Array, "rows value_heads value_dim"], z: Float[Array, "rows outputs"]
) -> Float32[Array, "rows outputs"]:
    out *= lax.rsqrt((out * out).mean(-1, keepdims=True) + params.eps) * params.norm_scale.astype(jnp.float32)
    return out.reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
