"""This device's ceilings, measured once per process."""

import functools

import jax
import jax.numpy as jnp

from research.measure import timing


@functools.cache
def copy_bandwidth() -> float:
    """Bytes per second, read plus written, of a pass over an array far larger than any cache."""
    size = 2**30 if jax.default_backend() == "gpu" else 2**27
    x = jax.random.bits(jax.random.key(0, impl="rbg"), (size // 4,), jnp.uint32)
    invert = jax.jit(jnp.invert)
    return 2 * size / timing.seconds_per_run(lambda: invert(x)).median


@functools.cache
def matmul_rate() -> float:
    """FLOP per second of a large product of random matrices: bfloat16 on a GPU, float32 elsewhere."""
    n, dtype = (8192, jnp.bfloat16) if jax.default_backend() == "gpu" else (512, jnp.float32)
    x = jax.random.normal(jax.random.key(0, impl="rbg"), (n, n), dtype)
    multiply = jax.jit(jnp.matmul)
    return 2 * n**3 / timing.seconds_per_run(lambda: multiply(x, x)).median


def roofline_fraction(seconds: float, *, bytes: int, flops: int = 0) -> float:
    """The least time that the ceilings allow, over the time taken. Pure reads can beat a copy, and so pass 1."""
    return max(bytes / copy_bandwidth(), flops / matmul_rate() if flops else 0) / seconds
