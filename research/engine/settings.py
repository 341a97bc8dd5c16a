"""All that can change without loading the weights again."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import ClassVar

from models import ModelConfig
from models.config import AttentionConfig, GdnConfig, MlaConfig
from models.drafters.interface import MAX_DRAFTS, Drafter
from models.drafters.load import KINDS
from pallas_kernels.attention import PageLayout, Tiles, select_attention
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, Codec, get_format
from pallas_kernels.formats.kivi import PerChannel
from pallas_kernels.gdn import select_gdn
from pallas_kernels.gdn.state import STATE_DTYPES
from pallas_kernels.own import Kernel, OwnKernels
from research.engine.batch import SLOTS
from research.engine.device import parse_size
from research.engine.paged import Mixer
from research.engine.profiles import find_profile
from research.engine.sampling import require_count, require_flag, require_seed
from research.engine.speculation.store import DraftLayout
from research.engine.states import Layout, StateLayout

_MOST_STEPS = 64


def require_draft_len(value: object) -> None:
    if isinstance(value, str) and value == "auto":
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_DRAFTS:
        raise InputError(f"draft_len cannot be {value!r}; give 1 to {MAX_DRAFTS}, or auto")


@dataclass(frozen=True)
class Settings:
    """See `Engine.load`."""

    DEFAULT_TOKENS: ClassVar[int] = 8192
    DEFAULT_STATES: ClassVar[int] = 16

    cache: str | Codec | CacheFormat = "bf16"
    page_size: int = 64
    route: str = "auto"
    tiles: Tiles | None = None
    max_tokens: int | None = None
    chunk: int | None = None
    seed: int = 0
    memory: str | int | None = None
    prompt_cache: bool = True
    state_dtype: str = "float32"
    max_requests: int | None = None
    checkpoint_memory: str | int = "4GiB"
    closing_call: bool = True
    spec: str | Drafter | None = None
    draft_len: int | str | None = None
    spec_source: str | os.PathLike[str] | None = None
    steps_per_dispatch: int = 1
    profile: str | os.PathLike[str] = "auto"
    sink: int | None = None
    recent: int | None = None
    kernels: Mapping[str, Kernel] | OwnKernels | None = None

    def __post_init__(self) -> None:
        require_count("page_size", self.page_size)
        object.__setattr__(self, "page_size", int(self.page_size))  # It may be one of numpy's.
        object.__setattr__(self, "kernels", OwnKernels.of(self.kernels))
        require_seed(self.seed)
        for name in ("sink", "recent"):
            if (count := getattr(self, name)) is not None:
                require_count(name, count, 0)
                object.__setattr__(self, name, int(count))
        for name in ("max_tokens", "chunk", "max_requests"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if (self.max_requests or 0) > SLOTS:
            raise InputError(f"max_requests cannot be {self.max_requests}; a step runs 1 to {SLOTS} requests")
        for name in ("prompt_cache", "closing_call"):
            require_flag(name, getattr(self, name))
        if not isinstance(self.tiles, Tiles | None):
            raise InputError(f"tiles must be a pallas_kernels.attention.Tiles or None, not {self.tiles!r}")
        if not isinstance(self.state_dtype, str) or self.state_dtype not in STATE_DTYPES:
            raise InputError(f"unknown state_dtype {self.state_dtype!r}; choose from {', '.join(STATE_DTYPES)}")
        if not isinstance(self.profile, str | os.PathLike):
            raise InputError(f"profile cannot be {self.profile!r}; give auto, none or a file")
        parse_size("checkpoint_memory", self.checkpoint_memory)
        self._check_spec()
        require_count("steps_per_dispatch", self.steps_per_dispatch)
        if self.steps_per_dispatch > _MOST_STEPS:
            raise InputError(f"steps_per_dispatch cannot be {self.steps_per_dispatch}; give 1 to {_MOST_STEPS}")
        if self.steps_per_dispatch > 1 and self.spec is not None:
            raise InputError("with a drafter a dispatch is one round; give steps_per_dispatch=1, or no spec")

    def _check_spec(self) -> None:
        if isinstance(self.spec, str) and self.spec == "none":
            object.__setattr__(self, "spec", None)
        named = isinstance(self.spec, str) and self.spec in KINDS
        if not (named or isinstance(self.spec, Drafter | None)):
            raise InputError(f"unknown spec {self.spec!r}; choose from none, {', '.join(KINDS)}, or give a Drafter")
        if self.spec_source is not None and not named:
            raise InputError(f"spec_source={self.spec_source!r} needs a spec that says what to load, such as mtp")
        if self.draft_len is not None:
            require_draft_len(self.draft_len)

    def draft_len_for(self, drafter: Drafter) -> int | str:
        asked = drafter.draft_len if self.draft_len is None else self.draft_len
        require_draft_len(asked)
        return asked if isinstance(asked, str) else int(asked)

    def round_width(self, drafter: Drafter) -> int:
        """The most rows that a sequence has in a round."""
        length = self.draft_len_for(drafter)
        return 1 + (MAX_DRAFTS if isinstance(length, str) else length)

    def draft_layout(self, drafter: Drafter, config: ModelConfig, dtype: str) -> DraftLayout:
        """A drafter has only pages. So it keeps no tokens in 16 bits, and quantizes each key alone."""
        format = get_format(self.cache)
        format = replace(format, key=format.value) if isinstance(format.key, PerChannel) else format
        paged = replace(self, cache=format, sink=0, recent=0)
        return DraftLayout(self.page_size, tuple(map(paged._pages, drafter.attention)), config.hidden, dtype)

    def chunk_for(self, gpu: bool) -> int:
        return self.chunk or (2048 if gpu else 512)

    def checkpoints(self, checkpoint_bytes: int) -> int:
        """How many the host keeps. They do not pack exactly, and JAX would stall to lock more memory for the last."""
        if not (self.prompt_cache and checkpoint_bytes):
            return 0
        if count := parse_size("checkpoint_memory", self.checkpoint_memory) // checkpoint_bytes:
            return count - count // 8
        raise InputError(
            f"checkpoint_memory={self.checkpoint_memory} holds no checkpoint of {checkpoint_bytes:,} bytes; "
            "raise it, or give prompt_cache=False"
        )

    def layouts(self, config: ModelConfig, dtype: str) -> list[Layout]:
        """Of each layer's pages or state."""
        mixers = [layer.mixer for layer in config.layers]
        if all(isinstance(mixer, GdnConfig) for mixer in mixers):
            raise InputError(f"all {len(mixers)} layers are GDN, and the engine needs one with attention to page")
        pages = self._layer_pages(config)
        return [
            StateLayout(mixer, self.state_dtype, dtype) if isinstance(mixer, GdnConfig) else pages[i]
            for i, mixer in enumerate(mixers)
        ]

    def mixers(self, config: ModelConfig) -> list[Mixer]:
        """Each layer's operation. Refuses what the route cannot serve, and starts JAX's backend."""
        profile, own = find_profile(self.profile, self.route), OwnKernels.of(self.kernels)
        if own.gdn and not any(isinstance(layer.mixer, GdnConfig) for layer in config.layers):
            raise InputError(f"this model has no GDN layer for {own.gdn.name}; choose a hybrid, such as tiny_hybrid")
        pages = self._layer_pages(config)
        return [
            select_gdn(self.route, mixer, profile=profile, own=own.gdn)
            if isinstance(mixer, GdnConfig)
            else select_attention(self.route, pages[i], mixer.heads, self.tiles, profile, own.attention)
            for i, mixer in enumerate(layer.mixer for layer in config.layers)
        ]

    @property
    def format(self) -> CacheFormat:
        return get_format(self.cache).keeping(self.sink, self.recent)

    def _layer_pages(self, config: ModelConfig) -> dict[int, PageLayout]:
        mixers = config.attending
        formats = self.format.by_layer(len(config.layers), list(mixers))
        return {i: self._pages(mixer, formats[i]) for i, mixer in mixers.items()}

    def _pages(self, mixer: AttentionConfig | MlaConfig, format: CacheFormat | None = None) -> PageLayout:
        format = format or self.format.in_layer()
        return PageLayout(format, mixer.kv_heads, mixer.head_dim, self.page_size, mixer.latent)
