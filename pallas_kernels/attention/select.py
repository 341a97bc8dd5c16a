"""One signature for attention, and the choice of what runs behind it."""

import dataclasses

from jaxtyping import Array, Float

from pallas_kernels.attention import hopper, reference
from pallas_kernels.attention.batch import VERIFY_WIDTH, Batch
from pallas_kernels.attention.cache import PagedCache, PageLayout, append
from pallas_kernels.attention.heads import HeadNorm, Heads
from pallas_kernels.attention.hopper import ingest, latent_ingest, prefill
from pallas_kernels.attention.tiles import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.routes import resolve_route


@dataclasses.dataclass(frozen=True)
class Attention:
    """Attention over pages that already hold the batch's own keys. Dead rows give zeros."""

    route: str
    tiles: Tiles = dataclasses.field(default_factory=Tiles)

    @property
    def name(self) -> str:
        return {"reference": "xla_paged", "hopper": "mgpu_paged_split"}[self.route]

    def name_for(self, layout: PageLayout, width: int) -> str:
        """The kernel that runs on spans of this width. `name` is that of decode over keys and values."""
        if self.route == "hopper" and layout.latent:
            return "mgpu_latent_split"
        return "mgpu_paged_prefill" if self.route == "hopper" and prefill.serves(layout, width) else self.name

    def prefill_width(self, layout: PageLayout) -> int:
        """The span width in which prompts run best."""
        return prefill.WIDTH if self.route == "hopper" and prefill.serves(layout, prefill.WIDTH) else VERIFY_WIDTH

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
        self.check(cache.layout, heads)
        if not width:
            raise InputError("a span cannot have 0 rows; give at least 1")
        if (spans, dim) != (len(batch.rows), cache.layout.head_dim):
            raise InputError(f"queries {q.shape} need {len(batch.rows)} spans and head dim {cache.layout.head_dim}")
        if window is not None and window < 1:
            raise InputError(f"a window of {window} tokens is empty; give at least 1, or none")
        if not causal and width > VERIFY_WIDTH:
            raise InputError(f"attention that is not causal takes spans of up to {VERIFY_WIDTH} rows, not {width}")
        if self.route == "hopper":
            return hopper.attend(q, cache, batch, scale=scale, window=window, causal=causal, tiles=self.tiles)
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
            return (
                latent_ingest.ingest(heads, cache, batch) if layout.latent else ingest.ingest(heads, norm, cache, batch)
            )
        q, keys, values = (
            (*heads.split_latent(layout.latent), None) if layout.latent else heads.split(layout.kv_heads, norm)
        )
        return q, append(cache, keys, values, batch)

    def fuses_append(self, layout: PageLayout) -> bool:
        """Whether `ingest` is one kernel. If not, it is several XLA launches."""
        return self.route == "hopper" and ingest.obstacle(layout) is None

    def check(self, layout: PageLayout, heads: int) -> None:
        if heads < 1 or heads % layout.kv_heads:
            raise InputError(f"{heads} query heads cannot share {layout.kv_heads} KV heads; choose a multiple")
        if self.route == "hopper":
            hopper.check(layout, heads, self.tiles)


def select_attention(route: str, layout: PageLayout, heads: int, tiles: Tiles | None = None) -> Attention:
    """Refuses, before anything compiles, a route that cannot serve this device or shape."""
    attention = Attention(resolve_route(route), tiles or Tiles())
    attention.check(layout, heads)
    return attention
