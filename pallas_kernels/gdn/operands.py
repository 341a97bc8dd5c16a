"""What the operation takes: a layer's sizes and parameters, the projected rows, and whose rows they are."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels.errors import InputError


@dataclasses.dataclass(frozen=True)
class GdnShape:
    """Value head `h` reads query and key head `h // group`."""

    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128
    taps: int = 4

    def __post_init__(self) -> None:
        for name, size in dataclasses.asdict(self).items():
            if size < 1:
                raise InputError(f"a GDN layer cannot have {name}={size}; give at least 1")
        if self.value_heads % self.key_heads:
            raise InputError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads; give a multiple")

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of the convolution: all query heads, then all key heads, then all value heads."""
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GdnParams:
    conv: Float[Array, "taps channels"]
    """The last tap weighs the token itself. A checkpoint's `conv1d.weight[:, 0].T`."""
    a_log: Float[Array, " value_heads"]
    dt_bias: Float[Array, " value_heads"]
    norm_scale: Float[Array, " value_dim"]
    """The output norm multiplies by this, not by one plus this."""
    eps: float = dataclasses.field(metadata={"static": True})


class GdnInputs(NamedTuple):
    """The outputs of a layer's input projections. Rows that are not live may hold anything, NaN included."""

    qkv: Float[Array, "spans width channels"]
    """Before the convolution."""
    z: Float[Array, "spans width outputs"]
    a: Float[Array, "spans width value_heads"]
    b: Float[Array, "spans width value_heads"]


class GdnBatch(NamedTuple):
    """Spans of consecutive rows of one sequence each.

    Row `i` of span `s` is live if `i < rows[s]`, and sits at position `starts[s] + i` of the sequence whose state is in
    `slots[s]`. A span starts where its slot's last one ended, or at 0, which ignores all that the slot holds. A span
    with no live row changes nothing, whatever its slot. In one call a sequence has either any number of prefill spans,
    in order, or one other span. The GPU route runs a span of more than 16 live rows as prefill, whatever its flag.
    """

    slots: Int32[Array, " spans"]
    starts: Int32[Array, " spans"]
    rows: Int32[Array, " spans"]
    prefill: Bool[Array, " spans"] | bool | None = None
    """Prefill spans run in chunks and the others token by token. With an array the GPU route launches the kernels of
    both kinds, so where the kind is known when tracing, give None if no span is prefill and `True` if all are."""

    def prefill_flags(self) -> Bool[Array, " spans"]:
        return jnp.broadcast_to(False if self.prefill is None else self.prefill, jnp.shape(self.rows))


def check_operands(shape: GdnShape, params: GdnParams, inputs: GdnInputs) -> None:
    lead, heads = inputs.qkv.shape[:2], shape.value_heads
    if 0 in lead:
        raise InputError(f"GDN inputs of shape {inputs.qkv.shape} have no row; give at least 1")
    expected = {
        "conv": (shape.taps, shape.channels),
        "a_log": (heads,),
        "dt_bias": (heads,),
        "norm_scale": (shape.value_dim,),
        "qkv": (*lead, shape.channels),
        "z": (*lead, shape.outputs),
        "a": (*lead, heads),
        "b": (*lead, heads),
    }
    given = vars(params) | inputs._asdict()
    for name, wanted in expected.items():
        if given[name].shape != wanted:
            raise InputError(f"GDN's {name} has shape {given[name].shape}, and {shape} needs {wanted}")
