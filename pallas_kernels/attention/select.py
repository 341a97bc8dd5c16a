"""One signature for attention, and the choice of what runs behind it."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from pallas_kernels.attention import hopper, portable, reference
from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.attention.cache import PagedCache, PageLayout, append
from pallas_kernels.attention.heads import HeadNorm, Heads
from pallas_kernels.attention.hopper import prefill
from pallas_kernels.attention.mgpu import ingest, latent_ingest
from pallas_kernels.attention.portable import prefill as portable_prefill
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.mosaic.target import HOPPER, Target, portable_card
from pallas_kernels.own import OwnKernel
from pallas_kernels.profile import NO_PROFILE, Profile
from pallas_kernels.routes import resolve_route


class AttentionCall(NamedTuple):
    """What a kernel of one's own may decide by, whether it serves a call."""

    layout: PageLayout
    heads: int
    width: int
    """Rows in a span: 1 for decode, up to 16 for verify, and more for prefill on a GPU."""
    window: int | None = None
    causal: bool = True


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention over pages that already hold the batch's own keys. Dead rows give zeros."""

    route: str
    tiles: Tiles = dataclasses.field(default_factory=Tiles)
    profile: Profile = NO_PROFILE
    own: OwnKernel | None = None
    """Runs the calls that it serves, in place of the route's kernel."""

    def own_for(self, call: AttentionCall) -> OwnKernel | None:
        return self.own if self.own and self.own.serves(call) else None

    def kernel(self, call: AttentionCall, spans: int) -> str:
        """The name of what such a call runs."""
        if own := self.own_for(call):
            return own.name
        return self.calibrated(call.layout, call.heads, spans, call.width).name_for(call.layout, call.width)

    def key(self, layout: PageLayout, heads: int, spans: int, width: int) -> str:
        """Names calls of this shape in a profile. Spans count as the next power of two."""
        shape = f"heads={heads}/{layout.kv_heads}x{layout.head_dim}" + f" latent={layout.latent}" * bool(layout.latent)
        call = f"{1 << (spans - 1).bit_length()}x{width}"
        return f"attention {self.route} {layout.format.name} page={layout.page_size} {shape} {call}"

    def calibrated(self, layout: PageLayout, heads: int, spans: int, width: int) -> "Attention":
        """What such a call runs. Tiles that are given come before the profile's."""
        key = self.key(layout, heads, spans, width)
        return self.profile.applied(self, key, Tiles) if self.tiles == Tiles() else self

    @property
    def name(self) -> str:
        return self._split_name("paged")

    def name_for(self, layout: PageLayout, width: int) -> str:
        """The route's kernel for spans of this width. `name` is that of decode over keys and values."""
        if self._prefills(layout, width):
            return "mgpu_paged_prefill" if self.route == "hopper" else "mma_paged_prefill"
        return self._split_name("latent" if layout.latent else "paged")

    def prefill_width(self, layout: PageLayout) -> int:
        """The span width in which prompts run best."""
        return prefill.WIDTH if self._prefills(layout, prefill.WIDTH) else VERIFY_WIDTH

    def __call__(
        self,
        q: Float[Array, "spans width heads dim"],
        cache: PagedCache,
        batch: Batch,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
    ) -> Float[Array, "spans width heads value_dim"]:
        """With a `window`, a row sees that many keys, its own included.

        If not `causal`, a row also sees its span's later live rows, those less than `window` ahead. Spans then have
        at most 16 rows.

        Over a latent cache the queries are absorbed, `[latent | rotary]`, and each head's result is a mix of latents.
        """
        spans, width, heads, dim = q.shape
        if (calibrated := self.calibrated(cache.layout, heads, spans, width)) is not self:
            return calibrated(q, cache, batch, scale=scale, window=window, causal=causal)
        self.check(cache.layout, heads)
        if not width:
            raise InputError("a span cannot have 0 rows; give at least 1")
        if (spans, dim) != (len(batch.rows), cache.layout.head_dim):
            raise InputError(f"queries {q.shape} need {len(batch.rows)} spans and head dim {cache.layout.head_dim}")
        if window is not None and window < 1:
            raise InputError(f"a window of {window} tokens is empty; give at least 1, or none")
        if not causal and width > VERIFY_WIDTH:
            raise InputError(f"attention that is not causal takes spans of up to {VERIFY_WIDTH} rows, not {width}")
        if own := self.own_for(AttentionCall(cache.layout, heads, width, window, causal)):
            like: Any = jax.ShapeDtypeStruct((spans, width, heads, cache.layout.value_dim), q.dtype)
            return own.run(like, q, cache, batch, static={"scale": scale, "window": window, "causal": causal})
        if self.route == "hopper":
            return hopper.attend(q, cache, batch, scale=scale, window=window, causal=causal, tiles=self.tiles)
        if self.route == "portable":
            return portable.attend(
                q, cache, batch, scale=scale, window=window, causal=causal, tiles=self.tiles, card=portable_card()
            )
        return reference.attend(q, cache, batch, scale=scale, window=window, causal=causal)

    def ingest(
        self, heads: Heads, norm: HeadNorm | None, cache: PagedCache, batch: Batch
    ) -> tuple[Float[Array, "spans width heads dim"], PagedCache]:
        """The queries, normalized and turned, and the cache with the keys and values appended.

        For a latent cache, `heads` holds the queries and the key as `Heads` describes, and there is no `norm`.
        """
        layout, shape = cache.layout, heads.vectors.shape
        if layout.latent and norm:
            raise InputError("a latent cache takes no norm of whole heads; normalize the latent first, and give None")
        if (shape[0], shape[-1]) != (len(batch.rows), layout.head_dim):
            raise InputError(f"heads {shape} need {len(batch.rows)} spans and head dim {layout.head_dim}")
        if self.fuses_append(layout):
            if layout.latent:
                return latent_ingest.ingest(heads, cache, batch, self._target)
            return ingest.ingest(heads, norm, cache, batch, self._target)
        q, keys, values = (
            (*heads.split_latent(layout.latent), None) if layout.latent else heads.split(layout.kv_heads, norm)
        )
        return q, append(cache, keys, values, batch)

    def fuses_append(self, layout: PageLayout) -> bool:
        """Whether `ingest` is one kernel. If not, it is several XLA launches."""
        return self.route != "reference" and ingest.obstacle(layout) is None

    def check(self, layout: PageLayout, heads: int) -> None:
        if heads < 1 or heads % layout.kv_heads:
            raise InputError(f"{heads} query heads cannot share {layout.kv_heads} KV heads; choose a multiple")
        if self.route != "reference":
            (hopper if self.route == "hopper" else portable).check(layout, heads, self.tiles)

    @property
    def _target(self) -> Target:
        return HOPPER if self.route == "hopper" else portable.target(self.tiles)

    def _prefills(self, layout: PageLayout, width: int) -> bool:
        kernel = prefill if self.route == "hopper" else portable_prefill
        return self.route != "reference" and kernel.serves(layout, width)

    def _split_name(self, cache: str) -> str:
        if self.route == "portable":
            return f"mma_{cache}_split_{'bulk' if self._target.bulk else 'async'}"
        return f"mgpu_{cache}_split" if self.route == "hopper" else "xla_paged"


def select_attention(
    route: str,
    layout: PageLayout,
    heads: int,
    tiles: Tiles | None = None,
    profile: Profile = NO_PROFILE,
    own: OwnKernel | None = None,
) -> Attention:
    """Refuses, before anything compiles, a route that cannot serve this device or shape."""
    attention = Attention(resolve_route(route), tiles or Tiles(), profile, own)
    attention.check(layout, heads)
    return attention
