"""The products of a mixture of SwiGLU experts, in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.matmul.reference import precision
from pallas_kernels.matmul.weights import Matrices, PackedWeight

NAME = "xla_experts"
BLOCK = 16


def mix_experts(
    x: Float[Array, "rows hidden"],
    gate_up: Matrices,
    down: Matrices,
    chosen: Int[Array, "rows top"],
    weights: Float[Array, "rows top"],
) -> Float[Array, "rows hidden"]:
    """Each row's sum, over its chosen experts, of `weight * down(silu(gate(x)) * up(x))`. Differentiable.

    The choices are grouped by expert into blocks of one shape, and a row adds its results in the order in which
    it chose. So an expert that no row chose is never read, and a row's bits do not depend on what other rows hold.
    """
    (rows, top), experts = chosen.shape, len(gate_up)
    size = 4 * BLOCK if chosen.size >= 4 * BLOCK * experts else BLOCK  # Each block copies its expert.
    seats, seated, owners = seat(chosen, experts, size)
    blocks = len(owners)

    def product(x: Array, matrices: Matrices, expert: Array) -> Array:
        if isinstance(matrices, PackedWeight):
            matrix = matrices.expert(expert).dequantize(x.dtype)
        else:
            matrix = lax.dynamic_index_in_dim(matrices, expert, keepdims=False)
        return jnp.einsum("ri,oi->ro", x, matrix, precision=precision(x.dtype), preferred_element_type=jnp.float32)

    def run(expert: Int[Array, ""], members: Int[Array, " block"]) -> Float32[Array, "block hidden"]:
        gate, up = jnp.split(product(x[members], gate_up, expert), 2, axis=-1)
        return product((jax.nn.silu(gate) * up).astype(x.dtype), down, expert)

    @jax.checkpoint  # A gradient would otherwise keep a copy of an expert for each block.
    def block(pair: tuple[Array, Array]) -> Float32[Array, "block hidden"]:
        return lax.cond(pair[0] < experts, run, lambda *_: jnp.zeros((size, x.shape[1]), jnp.float32), *pair)

    results = lax.map(block, (owners, seated.reshape(blocks, size))).reshape(blocks * size, -1)
    return (results[seats].reshape(rows, top, -1) * weights[..., None]).sum(axis=1).astype(x.dtype)


def project_experts(
    x: Float[Array, "rows inputs"], matrices: Matrices, chosen: Int[Array, "rows top"]
) -> Float[Array, "rows top outputs"]:
    """Each row times each matrix that it chose."""

    def row(pair: tuple[Array, Array]) -> Float[Array, "top outputs"]:
        if isinstance(matrices, PackedWeight):
            own = jax.vmap(matrices.expert)(pair[1])
            own = jax.vmap(lambda matrix: matrix.dequantize(x.dtype))(own)
        else:
            own = matrices[pair[1]]
        return jnp.einsum("i,toi->to", pair[0], own, precision=precision(x.dtype))

    return lax.map(row, (x, chosen))


def seat(
    chosen: Int[Array, "rows top"], experts: int, size: int = BLOCK
) -> tuple[Int[Array, " choices"], Int[Array, " seats"], Int[Array, " blocks"]]:
    """Each choice's seat, each seat's row, and each block's expert, which is `experts` for a block not in use."""
    blocks = min(chosen.size, chosen.size // size + experts)
    seats, ends = _seats(chosen.ravel(), experts, size)
    seated = jnp.zeros(blocks * size, jnp.int32).at[seats].set(jnp.arange(chosen.size) // chosen.shape[1])
    return seats, seated, (jnp.arange(blocks)[:, None] >= ends).sum(axis=1)


def _seats(
    choices: Int[Array, " choices"], experts: int, size: int
) -> tuple[Int[Array, " choices"], Int[Array, " experts"]]:
    """Each choice's row in the run of all blocks, and the block at which each expert's blocks end."""
    ranks = jnp.cumsum(choices[:, None] == jnp.arange(experts), axis=0)
    blocks = -(-ranks[-1] // size)
    ends = jnp.cumsum(blocks)
    return (ends - blocks)[choices] * size + ranks[jnp.arange(len(choices)), choices] - 1, ends
