"""Rotary position embeddings, with the context extensions of Llama 3 and YaRN."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the pairs that turn fewer than `low` times over the original context, and keeps those above `high`."""

    factor: float
    original_positions: int
    low: float = 1.0
    high: float = 4.0

    def kept(self, theta: float, frequencies: Float[np.ndarray, " pairs"]) -> Float[np.ndarray, " pairs"]:
        turns = self.original_positions * frequencies / math.tau
        return np.interp(turns, [self.low, self.high], [0.0, 1.0])


@dataclass(frozen=True)
class YarnScaling:
    """Like `Llama3Scaling`, but the blend between `low` and `high` turns is linear in the pair's index."""

    factor: float
    original_positions: int
    low: float = 1.0
    high: float = 32.0
    whole_pairs: bool = True

    def kept(self, theta: float, frequencies: Float[np.ndarray, " pairs"]) -> Float[np.ndarray, " pairs"]:
        pairs = len(frequencies)
        first, last = (pairs * math.log(self.original_positions / (n * math.tau), theta) for n in (self.high, self.low))
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - np.clip((np.arange(pairs) - first) / ((last - first) or 1e-3), 0, 1)


@dataclass(frozen=True)
class Rope:
    """Channel i pairs with channel i + dim / 2. `gain` multiplies both queries and keys."""

    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None
    gain: float = 1.0

    def frequencies(self, dim: int) -> Float[np.ndarray, " pairs"]:
        """Radians per position."""
        plain = self.theta ** (-np.arange(0, dim, 2) / dim)
        if self.scaling is None:
            return plain
        kept = self.scaling.kept(self.theta, plain)
        return plain * (kept + (1 - kept) / self.scaling.factor)

    def turns(self, positions: Int[Array, "*rows"], dim: int) -> tuple[Float[Array, "*rows pairs"], ...]:
        """The cosine and the sine of each pair's angle, times the gain."""
        angles = positions[..., None].astype(jnp.float32) * self.frequencies(dim).astype(np.float32)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
