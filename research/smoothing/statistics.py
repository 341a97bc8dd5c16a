"""The moments of each attention layer's queries, keys and values.

They are taken before RoPE, on short windows. Turning them is exact for a distribution that is the same at every
position, so one short run serves every length.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from models import Model
from models.config import AttentionConfig
from models.context import Cacheless
from models.decoder import Layer
from models.mixers import Attention
from pallas_kernels.matmul import PackedWeight

_SINKS = 4  # A sequence's first tokens are unlike the rest, and would outweigh them.


class Moments(NamedTuple):
    """Of one layer, by KV head. The queries that share a KV head are pooled."""

    key_mean: Float[np.ndarray, "kv_heads dim"]
    value_mean: Float[np.ndarray, "kv_heads dim"]
    queries: Float[np.ndarray, "kv_heads dim dim"]
    keys: Float[np.ndarray, "kv_heads dim dim"]
    values: Float[np.ndarray, "kv_heads dim dim"]
    outputs: Float[np.ndarray, "kv_heads dim dim"]
    """Of the rows of the output projection, which read the values."""

    def turned(self, config: AttentionConfig, positions: int) -> Self:
        """After RoPE, over all of these positions. A channel `x` with the partner `y` becomes `x cos + y sin`."""
        partner, cos, sin, cos_cos, cos_sin, sin_sin = _mean_turns(config, positions)

        def square(x: np.ndarray) -> np.ndarray:
            cross = cos_sin * x[..., partner]
            return cos_cos * x + cross + cross.mT + sin_sin * x[:, partner][..., partner]

        mean = cos * self.key_mean + sin * self.key_mean[:, partner]
        return self._replace(key_mean=mean, queries=square(self.queries), keys=square(self.keys))


@functools.cache
def _mean_turns(config: AttentionConfig, positions: int) -> tuple[np.ndarray, ...]:
    """Each channel's partner, and the means of the channels' cosines and signed sines and of their products."""
    frequencies, channel = config.rope.frequencies(config.rotary_dim or config.head_dim), np.arange(config.head_dim)
    pairs, rest = len(frequencies), config.head_dim - 2 * len(frequencies)
    partner = np.where(channel < 2 * pairs, (channel + pairs) % (2 * pairs), channel)
    signed, gain = np.r_[-frequencies, frequencies, np.zeros(rest)], np.where(channel < 2 * pairs, config.rope.gain, 1)

    def mean(frequency: np.ndarray) -> np.ndarray:
        """Of `exp(i frequency position)`, a geometric series."""
        turns = frequency / (2 * np.pi)
        return np.exp(0.5j * frequency * (positions - 1)) * np.sinc(turns * positions) / np.sinc(turns)

    one, half = gain * mean(signed), np.outer(gain, gain) / 2
    sums, differences = half * mean(signed[:, None] + signed), half * mean(signed[:, None] - signed)
    cos_cos, cos_sin, sin_sin = np.real(differences + sums), np.imag(sums - differences), np.real(differences - sums)
    return partner, np.real(one), np.imag(one), cos_cos, cos_sin, sin_sin


def gather(model: Model, windows: Int[np.ndarray, "windows tokens"]) -> dict[int, Moments]:
    """By layer. It runs the model with no cache."""
    means: dict[int, list[np.ndarray]] = {}
    for window in windows:
        x = model.decoder.vocabulary.embed(jnp.asarray(window)[None])
        for index, layer in enumerate(model.decoder.layers):
            x, found = _run_layer(layer, x)
            if found:
                before = means.get(index, [0] * len(found))
                means[index] = [a + np.asarray(b) / len(windows) for a, b in zip(before, found, strict=True)]
    return {index: Moments(*found) for index, found in means.items()}


@jax.jit
def _run_layer(layer: Layer, x: Float[Array, "1 tokens hidden"]) -> tuple[Float[Array, "1 tokens hidden"], list[Array]]:
    context = Cacheless(jnp.arange(x.shape[1])[None])
    out, mixer = layer(x, None, context)[0], layer.mixer
    if not isinstance(mixer, Attention):
        return out, []
    heads, config, matrix = layer.project(x[0], context.positions[0]), mixer.config, mixer.output.matrix
    unturned = heads._replace(cos=heads.cos[..., :0], sin=heads.sin[..., :0])
    q, keys, values = (part[_SINKS:].astype(jnp.float32) for part in unturned.split(config.kv_heads, mixer.norm))
    rows = matrix.dequantize(jnp.float32) if isinstance(matrix, PackedWeight) else matrix.astype(jnp.float32)

    def square(x: Array) -> Float[Array, "kv_heads dim dim"]:
        x = x.reshape(len(x), config.kv_heads, -1, config.head_dim)
        return jnp.einsum("thgd,thge->hde", x, x, precision="highest") / (len(x) * x.shape[2])

    return out, [keys.mean(0), values.mean(0), *map(square, (q, keys, values, rows))]
