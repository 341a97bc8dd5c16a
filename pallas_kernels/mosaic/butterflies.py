"""The Hadamard rotation of a tile's rows, in any layout that can exchange columns."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.formats import Hadamard


def rotate(
    x: Float32[Array, "rows dim"], column: Int32[Array, "rows dim"], partner: Callable[[Array, int], Array]
) -> Float32[Array, "rows dim"]:
    """`Hadamard().apply(x)`, where `partner(x, d)` puts column `c ^ d` in place of column `c`."""
    block = Hadamard.block(x.shape[1])
    for distance in (1 << stage for stage in range(block.bit_length() - 1)):
        x = partner(x, distance) + x * jnp.where(column & distance == 0, 1.0, -1.0)
    return x * block**-0.5
