"""All that can change without loading the weights again."""

from dataclasses import dataclass
from typing import ClassVar

from models import ModelConfig
from pallas_kernels.attention import Attention, PageLayout, Tiles, select_attention
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, get_format
from research.engine.sampling import require_count


@dataclass(frozen=True)
class Settings:
    """See `Engine.load`."""

    DEFAULT_TOKENS: ClassVar[int] = 8192

    cache: str | CacheFormat = "bf16"
    page_size: int = 64
    route: str = "auto"
    tiles: Tiles | None = None
    max_tokens: int | None = None
    chunk: int | None = None
    seed: int = 0
    memory: str | int | None = None
    prompt_cache: bool = True

    def __post_init__(self) -> None:
        require_count("page_size", self.page_size)
        object.__setattr__(self, "page_size", int(self.page_size))  # It may be one of numpy's.
        require_count("seed", self.seed, least=0)
        for name in ("max_tokens", "chunk"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if not isinstance(self.prompt_cache, bool):
            raise InputError(f"prompt_cache must be True or False, not {self.prompt_cache!r}")

    def chunk_for(self, gpu: bool) -> int:
        return self.chunk or (2048 if gpu else 512)

    def layouts(self, config: ModelConfig) -> list[PageLayout]:
        cache, mixers = get_format(self.cache), [layer.mixer for layer in config.layers]
        return [PageLayout(cache, mixer.kv_heads, mixer.head_dim, self.page_size) for mixer in mixers]

    def attentions(self, config: ModelConfig) -> list[Attention]:
        """Each layer's attention function. Refuses what the route cannot serve, and starts JAX's backend."""
        return [
            select_attention(self.route, layout, layer.mixer.heads, tiles=self.tiles)
            for layout, layer in zip(self.layouts(config), config.layers, strict=True)
        ]
