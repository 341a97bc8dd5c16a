"""One signature for Gated DeltaNet, and the choice of what runs behind it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.errors import InputError
from pallas_kernels.gdn import mgpu, reference
from pallas_kernels.gdn.operands import GdnBatch, GdnInputs, GdnParams, GdnShape, check_operands
from pallas_kernels.gdn.state import GdnState, slot_types
from pallas_kernels.gdn.tiles import GdnTiles
from pallas_kernels.mosaic.target import HOPPER, Target, portable_target
from pallas_kernels.own import OwnKernel
from pallas_kernels.profile import NO_PROFILE, Profile
from pallas_kernels.routes import resolve_route


class GdnCall(NamedTuple):
    """What a kernel of one's own may decide by, whether it serves a call."""

    shape: GdnShape
    state_dtype: str
    width: int
    """Rows in a span."""
    prefill: bool
    """Whether any span may be prefill."""


@dataclasses.dataclass(frozen=True)
class Gdn:
    """Convolution, SiLU, l2 norms, gates, the delta rule and the gated output norm. Dead rows give zeros."""

    route: str
    shape: GdnShape
    tiles: GdnTiles = dataclasses.field(default_factory=GdnTiles)
    profile: Profile = NO_PROFILE
    own: OwnKernel | None = None
    """Runs the calls that it serves, in place of the route's kernel."""

    def __post_init__(self) -> None:
        if self.route != "reference":
            mgpu.check(self.route, self.shape, self.tiles)

    @property
    def name(self) -> str:
        return self.name_for(prefill=False)

    def name_for(self, prefill: bool) -> str:
        """The route's kernel for spans of this kind. `name` is that of decode."""
        if self.route == "reference":
            return "xla_gdn"
        return f"{'mgpu' if self.route == 'hopper' else 'mma'}_gdn_{'chunked' if prefill else 'recurrent'}"

    def kernel(self, state_dtype: DTypeLike, spans: int, width: int, prefill: bool) -> str:
        """The name of what such a call runs."""
        if own := self._own_for(state_dtype, width, prefill):
            return own.name
        return self.calibrated(state_dtype, spans, width, prefill).name_for(prefill)

    def key(self, state_dtype: DTypeLike, spans: int, width: int, prefill: bool) -> str:
        """Names such calls in a profile. All prefill has one name, so that no cut of a prompt changes a bit."""
        heads, call = f"{self.shape.key_heads}/{self.shape.value_heads}", "prefill" if prefill else f"{spans}x{width}"
        return f"gdn {self.route} {jnp.dtype(state_dtype).name} heads={heads} {call}"

    def calibrated(self, state_dtype: DTypeLike, spans: int, width: int, prefill: bool) -> "Gdn":
        """What such a call runs. Tiles that are given come before the profile's."""
        key = self.key(state_dtype, spans, width, prefill or width > mgpu.MAX_ROWS)
        return self.profile.applied(self, key, GdnTiles) if self.tiles == GdnTiles() else self

    def __call__(
        self, params: GdnParams, inputs: GdnInputs, state: GdnState, batch: GdnBatch
    ) -> tuple[Float[Array, "spans width outputs"], GdnState]:
        """The output has the type of `inputs.qkv`. Under `jit`, a donated state is updated in place."""
        self._check(params, inputs, state, batch)
        prefill = batch.prefill is not None and batch.prefill is not False
        if kernel := self._own_for(state.matrix.dtype, inputs.qkv.shape[1], prefill):
            like: Any = jax.ShapeDtypeStruct(inputs.z.shape, inputs.qkv.dtype)
            flagged = batch._replace(prefill=batch.prefill_flags())
            return kernel.run((like, state), params, inputs, state, flagged, static={"shape": self.shape})
        if self.route != "reference":
            own = self.calibrated(state.matrix.dtype, len(inputs.qkv), inputs.qkv.shape[1], prefill)
            return mgpu.run(self.shape, params, inputs, state, batch, own.tiles, own._target)
        return reference.run(self.shape, params, inputs, state, batch._replace(prefill=batch.prefill_flags()))

    def preview(
        self, params: GdnParams, inputs: GdnInputs, state: GdnState, batch: GdnBatch
    ) -> Float[Array, "spans width outputs"]:
        """The output of a call on spans of up to 16 rows, none of them prefill. The state is only read.

        To keep the first few rows, call the operation on the same inputs with fewer `rows`.
        """
        self._check(params, inputs, state, batch)
        if (width := inputs.qkv.shape[1]) > mgpu.MAX_ROWS:
            raise InputError(f"a GDN preview takes spans of up to {mgpu.MAX_ROWS} rows, not {width}")
        if batch.prefill is not None and batch.prefill is not False:
            raise InputError("a GDN preview takes no prefill spans; give the batch prefill=None")
        if self._own_for(state.matrix.dtype, width, prefill=False):
            return self(params, inputs, state, batch)[0]
        if self.route != "reference":
            own = self.calibrated(state.matrix.dtype, len(inputs.qkv), width, prefill=False)
            return mgpu.preview(self.shape, params, inputs, state, batch._replace(prefill=None), own.tiles, own._target)
        return reference.preview(self.shape, params, inputs, state, batch._replace(prefill=batch.prefill_flags()))

    def _own_for(self, state_dtype: DTypeLike, width: int, prefill: bool) -> OwnKernel | None:
        call = GdnCall(self.shape, jnp.dtype(state_dtype).name, width, prefill or width > mgpu.MAX_ROWS)
        return self.own if self.own and self.own.serves(call) else None

    @property
    def _target(self) -> Target:
        return HOPPER if self.route == "hopper" else portable_target()

    def _check(self, params: GdnParams, inputs: GdnInputs, state: GdnState, batch: GdnBatch) -> None:
        check_operands(self.shape, params, inputs)
        for name, field in batch._asdict().items():
            given = () if field is None else jnp.shape(field)
            if given != inputs.qkv.shape[:1] and (name, given) != ("prefill", ()):
                raise InputError(f"the GDN batch's {name} has shape {given}, and the inputs {len(inputs.qkv)} spans")
        types = slot_types(self.shape, state.matrix.dtype, inputs.qkv.dtype)
        for name, given, wanted in zip(state._fields, state, types, strict=True):
            if (given.shape[1:], given.dtype) != (wanted.shape, wanted.dtype):
                raise InputError(
                    f"the GDN state's {name} is {given.dtype}{list(given.shape[1:])} per slot, not"
                    f" {wanted.dtype}{list(wanted.shape)}; make it with this layer's shape and the inputs' dtype"
                )


def select_gdn(
    route: str,
    shape: GdnShape,
    tiles: GdnTiles | None = None,
    profile: Profile = NO_PROFILE,
    own: OwnKernel | None = None,
) -> Gdn:
    """Refuses, before anything compiles, a route that cannot serve this device or shape."""
    return Gdn(resolve_route(route), shape, tiles or GdnTiles(), profile, own)
