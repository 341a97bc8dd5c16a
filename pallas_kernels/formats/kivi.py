"""KIVI's codecs (arXiv:2402.02750): even levels from a group's least value to its greatest."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Float16, Float32, Shaped, UInt

from pallas_kernels.errors import InputError
from pallas_kernels.formats.codec import CacheFormat, Codec, in_steps, stored_scale
from pallas_kernels.formats.levels import Uniform

_LARGEST = float(jnp.finfo(jnp.float16).max)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinMax(Codec):
    """A group reads back as `code * scale + least`. So it has two float16 numbers, and only the reference reads it."""

    group: int | None = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits > 8 or (self.scaled, self.scale_dtype, self.transform) != (True, "float16", None):
            raise InputError(f"{type(self).__name__} takes `bits` from 1 to 8 and `group`; leave out any other field")

    @property
    def widen(self) -> Uniform:
        return Uniform(0)

    def scale_count(self, dim: int) -> int:
        return 2 * super().scale_count(dim)

    def encode(self, x: Float32[Array, "... group"]) -> tuple[Float32[Array, "... group"], Float16[Array, "... 2"]]:
        x, top = jnp.clip(x, -_LARGEST, _LARGEST), 2**self.bits - 1
        least = -stored_scale(-x.min(-1, keepdims=True))
        scale = stored_scale(jnp.maximum(x.max(-1, keepdims=True) - least, 0) / top)
        return jnp.clip(jnp.round(in_steps(x - least, scale)), 0, top), jnp.concatenate([scale, least], -1)

    def quantize(self, x: Float[Array, "... dim"]) -> tuple[UInt[Array, "... dim"], Float[Array, "... scales"]]:
        *lead, dim = x.shape
        codes, scales = self.encode(x.astype(jnp.float32).reshape(*lead, -1, self.group_size(dim)))
        return codes.reshape(x.shape).astype(jnp.uint32), scales.reshape(*lead, -1)

    def decode(self, codes: UInt[Array, "... dim"], scales: Float[Array, "... scales"]) -> Float32[Array, "... dim"]:
        scale, least = jnp.split(scales.astype(jnp.float32).reshape(*scales.shape[:-1], -1, 2), 2, axis=-1)
        return (self.widen(codes).reshape(*scale.shape[:-1], -1) * scale + least).reshape(codes.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerChannel(MinMax):
    """For keys: a group is one channel of `group` consecutive tokens, which wait in 16 bits until all have come.

    The pages hold those tokens' matrix transposed, so that in each token's place lie whole groups.
    """

    def by_channel(self, x: Shaped[Array, "... tokens dim"]) -> Shaped[Array, "... tokens dim"]:
        """From whole groups of tokens to the vectors that are stored in their places."""
        dim = x.shape[-1]
        return x.reshape(-1, self.group_size(dim), dim).swapaxes(1, 2).reshape(x.shape)

    def by_token(self, x: Shaped[Array, "... tokens dim"]) -> Shaped[Array, "... tokens dim"]:
        """The inverse of `by_channel`."""
        dim = x.shape[-1]
        return x.reshape(-1, dim, self.group_size(dim)).swapaxes(1, 2).reshape(x.shape)


def kivi(bits: int) -> CacheFormat:
    """With the paper's groups of 32 and residual of 128 tokens."""
    return CacheFormat(f"kivi{bits}", PerChannel(bits=bits), MinMax(bits=bits), recent=128)
