"""Choosing the next token, on the device."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt32

from pallas_kernels.errors import InputError


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")


def require_seed(seed: object) -> None:
    require_count("seed", seed, least=0)
    if isinstance(seed, Integral) and int(seed) >= 2**63:
        raise InputError(f"seed cannot be {seed}; give one below 2**63")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """One request's settings. Temperature applies first, then top-k, then top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    key: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 (greedy) or a positive number, not {self.temperature!r}")
        if self.top_k is not None:
            require_count("top_k", self.top_k)
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")


def request_key(seed: int, prompt: Sequence[int]) -> tuple[int, int]:
    """Depends on the request alone, and differs between prompts that share a seed."""
    require_count("seed", seed, least=0)
    digest = hashlib.sha256(f"{seed} ".encode() + array("i", prompt).tobytes()).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])


class SamplingRows(NamedTuple):
    """The settings of a batch's spans. `cuts` is None if no span has any, which spares a sort of the vocabulary."""

    temperature: Float[np.ndarray, " spans"]
    keys: UInt32[np.ndarray, "spans 2"]
    cuts: tuple[Int[np.ndarray, " spans"], Float[np.ndarray, " spans"]] | None

    @classmethod
    def stack(cls, settings: Sequence[Sampling]) -> Self | None:
        """None if every span is greedy."""
        if not any(s.temperature for s in settings):
            return None
        cuts = None
        if any(s.top_k or s.top_p for s in settings):
            no_limit = np.iinfo(np.int32).max
            top_k = np.array([min(s.top_k or no_limit, no_limit) for s in settings], np.int32)
            cuts = top_k, np.array([s.top_p or 1.0 for s in settings], np.float32)
        temperature = np.array([s.temperature for s in settings], np.float32)
        return cls(temperature, np.array([s.key for s in settings], np.uint32), cuts)


def sample(
    logits: Float[Array, "spans vocab"], positions: Int[Array, " spans"], rows: SamplingRows | None
) -> Int[Array, " spans"]:
    """A token's noise comes from its request's key and its position, never from its place in the batch."""
    greedy = jnp.argmax(logits, axis=-1)
    if rows is None:
        return greedy
    drawn = jax.vmap(jax.random.categorical)(position_keys(rows, positions), shaped(logits, rows))
    return jnp.where(rows.temperature > 0, drawn, greedy)


def shaped(logits: Float[Array, "spans vocab"], rows: SamplingRows) -> Float[Array, "spans vocab"]:
    """The logits that a span with a temperature draws from."""
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)
    logits = (logits - logits.max(axis=-1, keepdims=True)) / temperature[:, None]
    return logits if rows.cuts is None else jax.vmap(_cut)(logits, *map(jnp.asarray, rows.cuts))


def position_keys(rows: SamplingRows, positions: Int[Array, " spans"]) -> Key[Array, " spans"]:
    keys = jax.random.wrap_key_data(jnp.asarray(rows.keys), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in)(keys, positions)


def _cut(logits: Float[Array, " vocab"], top_k: Int[Array, ""], top_p: Float[Array, ""]) -> Float[Array, " vocab"]:
    """Keeps the k best tokens, then the fewest of those that hold `top_p` of their mass. Ties stay together."""
    ranked = jnp.sort(logits, descending=True)
    kept = ranked >= ranked[jnp.minimum(top_k, len(ranked)) - 1]
    mass = jax.nn.softmax(ranked, where=kept)
    kept &= (jnp.cumsum(mass) - mass < top_p) | (top_p >= 1)
    return jnp.where(logits >= jnp.min(ranked, where=kept, initial=ranked[0]), logits, -jnp.inf)
