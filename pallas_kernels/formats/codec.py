"""The contract between a cache format and everything that stores or reads it."""

import abc
import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Float, Float16, Float32, Shaped, UInt

from pallas_kernels.errors import InputError
from pallas_kernels.formats import packing
from pallas_kernels.formats.calibration import Calibration
from pallas_kernels.formats.levels import Lookup
from pallas_kernels.formats.transforms import Transform

type Encoded = tuple[Shaped[Array, "... group"], Float[Array, "... 1"] | None]

_SCALE_DTYPES = ("float16", "float8_e4m3fn")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Codec(abc.ABC):
    """How one key or value vector is stored: `transform(x) ≈ widen(codes) * scale`.

    A subclass is a frozen dataclass that gives `bits`, `encode` and `widen`.
    """

    bits: int
    """Bits per code: 1 to 8, 16 or 32."""
    group: int | None = None
    """Consecutive channels that share a scale. None is the whole head."""
    scaled: bool = True
    """False if there are no scales at all."""
    scale_dtype: str = "float16"
    """Or float8_e4m3fn, which only the reference route reads."""
    transform: Transform | None = None

    if TYPE_CHECKING:

        @property
        def widen(self) -> Callable[[UInt[Array, "..."]], Float32[Array, "..."]]:
            """Codes to the levels that they stand for, elementwise: a method, or a value from `levels.py`."""
            ...

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._check_fields()
        if not isinstance(self.bits, int) or self.bits not in (*range(1, 9), 16, 32):
            raise InputError(f"{name} cannot have codes of {self.bits!r} bits; choose from 1 to 8, 16 and 32")
        if self.group is not None and not (isinstance(self.group, int) and self.group >= 1):
            raise InputError(f"{name} cannot have groups of {self.group!r} channels; give 1 or more, or None")
        if self.scale_dtype not in _SCALE_DTYPES:
            raise InputError(f"{name} cannot have scales of {self.scale_dtype!r}; choose {' or '.join(_SCALE_DTYPES)}")
        if not isinstance(self.transform, Transform | None):
            raise InputError(
                f"{name} cannot have the transform {self.transform!r}; give Hadamard(), a Transform or None"
            )
        if not callable(getattr(self, "widen", None)):
            raise InputError(f"{name} has no `widen`; give it a method, or a Uniform, Lookup or FloatBits")
        if isinstance(self.widen, Lookup) and len(self.widen.table) != 2**self.bits:
            raise InputError(f"{name} lists {len(self.widen.table)} levels; {self.bits} bits need {2**self.bits}")

    def _check_fields(self) -> None:
        for field in dataclasses.fields(self):
            owner = next((cls for cls in type(self).__mro__ if field.name in vars(cls)), None)
            if owner and not ("__dataclass_fields__" in vars(owner) and field.name in inspect.get_annotations(owner)):
                raise InputError(
                    f"{owner.__name__}.{field.name} has no effect; give it a type annotation,"
                    " and the class @dataclasses.dataclass(frozen=True, kw_only=True)"
                )
            try:
                hash(getattr(self, field.name))
            except TypeError:
                raise InputError(
                    f"{type(self).__name__}.{field.name} cannot be hashed, which jit needs;"
                    " use a tuple for a list or an array, and frozen=True for a dataclass"
                ) from None

    @abc.abstractmethod
    def encode(self, x: Float32[Array, "... group"]) -> Encoded:
        """Each transformed group to its codes, whole numbers in `[0, 2**bits)`, and its scale."""

    def group_size(self, dim: int) -> int:
        """A group that does not divide the head shrinks until it does: 64 becomes 32 in a head of 96."""
        return math.gcd(self.group or dim, dim)

    def scale_count(self, dim: int) -> int:
        return dim // self.group_size(dim) if self.scaled else 0

    def scale_words(self, dim: int) -> int:
        return -(-self.scale_count(dim) * jnp.dtype(self.scale_dtype).itemsize // 2)

    def word_count(self, dim: int) -> int:
        return packing.word_count(dim, self.bits)

    def quantize(self, x: Float[Array, "... dim"]) -> tuple[UInt[Array, "... dim"], Float[Array, "... scales"]]:
        """Transforms and encodes whole vectors."""
        x = self.transform.apply(x) if self.transform else x.astype(jnp.float32)
        *lead, dim = x.shape
        codes, scales = self.encode(x.reshape(*lead, -1, self.group_size(dim)))
        scales = jnp.zeros((*lead, 0), self.scale_dtype) if scales is None else scales[..., 0].astype(self.scale_dtype)
        return codes.reshape(x.shape).astype(jnp.uint32), scales

    def decode(self, codes: UInt[Array, "... dim"], scales: Float[Array, "... scales"]) -> Float32[Array, "... dim"]:
        """The stored vectors, still transformed."""
        levels = self.widen(codes).astype(jnp.float32)
        if not self.scaled:
            return levels
        return (levels.reshape(*scales.shape, -1) * scales[..., None].astype(jnp.float32)).reshape(codes.shape)

    def round_trip(self, x: Float[Array, "... dim"]) -> Float32[Array, "... dim"]:
        """What attention sees in place of `x`."""
        stored = self.decode(*self.quantize(x))
        return self.transform.undo(stored) if self.transform else stored


@dataclasses.dataclass(frozen=True)
class CacheFormat:
    """A codec for keys and one for values. Any two combine."""

    name: str
    key: Codec
    value: Codec
    sink: int = 0
    """How many of a sequence's first tokens attention reads in 16 bits."""
    recent: int = 0
    """How many of the newest tokens that a row sees, its own included, it reads in 16 bits."""
    layers: tuple[tuple[int, "CacheFormat"], ...] = ()
    """Layers that have another format's codecs, as `with_layers` sets them. A negative number counts from the end."""
    calibration: Calibration | None = None
    """With one, keys and values are smoothed by statistics of the model before any codec sees them."""

    def __post_init__(self) -> None:
        for name in ("sink", "recent"):
            if type(count := getattr(self, name)) is not int or count < 0:
                raise InputError(f"{name} cannot be {count!r}; give a whole number of tokens, or 0 for none")
        for codec in (self.key, self.value):
            if not isinstance(codec, Codec):
                raise InputError(f"a format takes instances of Codec, such as FORMATS['int8'].key, not {codec!r}")
        if not isinstance(self.calibration, Calibration | None):
            raise InputError(f"calibration cannot be {self.calibration!r}; use pallas_kernels.formats.calibrated")
        if not isinstance(self.layers, tuple):
            raise InputError(f"layers cannot be {self.layers!r}; use pallas_kernels.formats.with_layers")
        for number, one in self.layers:
            if not one.only_codecs:
                raise InputError(
                    f"layer {number} cannot be {one.name}: a layer has only codecs of its own, such as rot4's, "
                    "and 16-bit tokens and calibration belong to the whole format"
                )

    @property
    def only_codecs(self) -> bool:
        """Whether it has no 16-bit tokens, layers or calibration, and so can be given to one layer."""
        return self == CacheFormat(self.name, self.key, self.value)

    @property
    def quantizes(self) -> bool:
        """Whether any layer has codes of fewer than 16 bits."""
        return min(self.key.bits, self.value.bits) < 16 or any(one.quantizes for _, one in self.layers)

    def in_layer(self, other: "CacheFormat | None" = None) -> "CacheFormat":
        """What one layer's pages need: this format's codecs or the `other`'s, and its 16-bit tokens.

        It is named without the list of layers, so that it shares compiled steps and tuned tiles with its like.
        """
        if other is not None:
            return CacheFormat(other.name, other.key, other.value).keeping(self.sink, self.recent)
        if not self.layers:
            return dataclasses.replace(self, calibration=None) if self.calibration else self
        plain = CacheFormat(re.sub(r"\[.*\]", "", self.name), self.key, self.value)
        return dataclasses.replace(plain, sink=self.sink, recent=self.recent) if plain.quantizes else plain

    def by_layer(self, count: int, paged: Sequence[int]) -> dict[int, "CacheFormat"]:
        """The format of each layer that has pages, in a model of `count` layers."""
        chosen: dict[int, CacheFormat] = {}
        for number, one in self.layers:
            if (index := number + count * (number < 0)) not in paged:
                choices = f"0 to {count - 1}" if len(paged) == count else ", ".join(map(str, paged))
                raise InputError(f"the model has no attention in layer {number} of {self.name}; choose from {choices}")
            if chosen.setdefault(index, one) != one:
                raise InputError(f"layer {index} cannot be both {chosen[index].name} and {one.name}; list it once")
        return {index: self.in_layer(chosen.get(index)) for index in paged}

    def keeping(self, sink: int | None = None, recent: int | None = None) -> "CacheFormat":
        """With these tokens in 16 bits, which its name then says. None leaves a count as it is.

        A format that has 16 bits for every token stays as it is.
        """
        counts = {"sink": sink, "recent": recent}
        changed = {name: count for name, count in counts.items() if count not in (None, getattr(self, name))}
        name = self.name + "".join(f"+{name}{count}" for name, count in changed.items())
        kept = dataclasses.replace(self, name=name, **changed)
        return kept if self.quantizes else self

    def bytes_per_token(self, head_dim: int) -> int:
        """Codes, padding and scales of one token in one KV head of one layer, unless that is among `layers`."""
        return sum(2 * (codec.word_count(head_dim) + codec.scale_words(head_dim)) for codec in (self.key, self.value))


def stored_scale(scale: Float32[Array, "..."]) -> Float16[Array, "..."]:
    """Rounds a scale to float16, saturating. Encode with the result, so that codes match what is read back."""
    # Rounding comes first. On a GPU, XLA drops a conversion that the next one undoes.
    return jnp.minimum(scale.astype(jnp.float16), float(jnp.finfo(jnp.float16).max))


def in_steps(x: Float32[Array, "..."], scale: Float[Array, "..."]) -> Float32[Array, "..."]:
    """`x * (1 / scale)`, and 0 where the scale is 0."""
    scale = scale.astype(jnp.float32)
    return x * jnp.where(scale > 0, 1 / scale, 0)


def absmax(x: Float32[Array, "... group"]) -> Float32[Array, "... 1"]:
    return jnp.abs(x).max(-1, keepdims=True)
