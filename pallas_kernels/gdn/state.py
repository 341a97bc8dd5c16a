"""What a GDN layer remembers of each sequence, and its checkpoints."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from pallas_kernels.errors import InputError
from pallas_kernels.gdn.operands import GdnShape

STATE_DTYPES = ("float32", "float16")
CHUNK = 16
"""Prefill runs in chunks of this many positions, which begin at its multiples."""


class GdnState(NamedTuple):
    """One layer's state for each slot. Without the slot axis it is a checkpoint of one sequence.

    Prefill leaves the chunk of its last row, even a full one, out of `matrix` and in the carry, and the next call runs
    those rows again. So the result does not depend on where a prompt is cut, and `seal` can take the last row back.
    The carry has position `p` in row `p % 16`.
    """

    matrix: Float[Array, "*slots value_heads value_dim key_dim"]
    """The transpose of the delta rule's `S`, before the carried rows."""
    conv: Float[Array, "*slots value_heads taps head_channels"]
    """The last rows before the convolution, with position `p` in row `p % taps`. Each value head has its own copy of
    its query and key channels, so that a thread block overwrites nothing that another reads."""
    keys: Float32[Array, "*slots key_heads 16 key_dim"]
    values: Float32[Array, "*slots value_heads 16 value_dim"]
    log_decays: Float32[Array, "*slots value_heads 16"]
    betas: Float32[Array, "*slots value_heads 16"]
    carried: Int32[Array, "*slots value_heads"]
    """How many of the sequence's last rows are in the carry. All heads agree."""

    @classmethod
    def empty(
        cls, shape: GdnShape, slots: int, state_dtype: DTypeLike = "float32", dtype: DTypeLike = "float32"
    ) -> Self:
        """`state_dtype` is the matrix's, float32 or float16, and `dtype` that of the inputs."""
        if slots < 1:
            raise InputError(f"a GDN state cannot have {slots} slots; give at least 1")
        return cls(*(jnp.zeros((slots, *x.shape), x.dtype) for x in slot_types(shape, state_dtype, dtype)))

    @staticmethod
    def slot_bytes(shape: GdnShape, state_dtype: DTypeLike = "float32", dtype: DTypeLike = "float32") -> int:
        """Of one slot or one checkpoint, in one layer."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in slot_types(shape, state_dtype, dtype))

    def checkpoint(self, slot: ArrayLike) -> Self:
        """The slot as it stands. After `restore`, its sequence goes on from the same position with the same bits."""
        return jax.tree.map(lambda x: x[slot], self)

    def seal(self, slot: ArrayLike) -> Self:
        """The checkpoint of just before the slot's last token, which must have come in a prefill span.

        After `restore`, the next span starts at that token's position.
        """
        checkpoint = self.checkpoint(slot)
        if not isinstance(checkpoint.carried, Tracer) and not checkpoint.carried.all():
            raise InputError(f"slot {slot} cannot be sealed: its last token did not come in a prefill span")
        return checkpoint._replace(carried=checkpoint.carried - 1)

    def restore(self, slot: ArrayLike, checkpoint: Self) -> Self:
        """In place under `jit`, if the state is donated."""
        return jax.tree.map(lambda x, saved: x.at[slot].set(saved), self, checkpoint)


def slot_types(shape: GdnShape, state_dtype: DTypeLike, dtype: DTypeLike) -> list[jax.ShapeDtypeStruct]:
    if state_dtype not in (*STATE_DTYPES, *map(jnp.dtype, STATE_DTYPES)):
        raise InputError(f"a GDN state cannot be {state_dtype}; choose from {', '.join(STATE_DTYPES)}")
    heads, key_dim, value_dim = shape.value_heads, shape.key_dim, shape.value_dim
    return [
        jax.ShapeDtypeStruct((heads, value_dim, key_dim), state_dtype),
        jax.ShapeDtypeStruct((heads, shape.taps, 2 * key_dim + value_dim), dtype),
        jax.ShapeDtypeStruct((shape.key_heads, CHUNK, key_dim), jnp.float32),
        jax.ShapeDtypeStruct((heads, CHUNK, value_dim), jnp.float32),
        jax.ShapeDtypeStruct((heads, CHUNK), jnp.float32),
        jax.ShapeDtypeStruct((heads, CHUNK), jnp.float32),
        jax.ShapeDtypeStruct((heads,), jnp.int32),
    ]
