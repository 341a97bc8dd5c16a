"""A model, a cache format and a route, put together."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, Self

import jax
import numpy as np

from models import Model, ModelConfig, Tokenizer, load_config, load_model
from pallas_kernels.attention import Attention, PagedCache, PageLayout, Tiles, select_attention
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, get_format
from research.engine.batch import PREFILL_SPANS, SPAN_ROWS, pack
from research.engine.pages import pages_for
from research.engine.sampling import Sampling, request_key, require_count
from research.engine.scheduler import Request, Scheduler
from research.engine.step import State, Weights, make_step

type Prompt = str | Sequence[int] | np.ndarray | jax.Array


@dataclass(frozen=True)
class Answer:
    text: str
    """Without special tokens. Empty if the model has no tokenizer."""
    ids: list[int]
    """The new tokens, with the end token if one came."""
    prompt_ids: list[int]
    finish: Literal["end", "length"]


@dataclass(frozen=True)
class Settings:
    """All that can change without loading the weights again. See `Engine.load`."""

    cache: str | CacheFormat = "bf16"
    page_size: int = 64
    route: str = "auto"
    tiles: Tiles | None = None
    max_tokens: int = 8192
    chunk: int = PREFILL_SPANS * SPAN_ROWS
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("page_size", "max_tokens", "chunk"):
            require_count(name, getattr(self, name))
        require_count("seed", self.seed, least=0)

    def for_layers(self, config: ModelConfig) -> tuple[list[PageLayout], list[Attention]]:
        """Each layer's page layout and attention function. Refuses what the route cannot serve."""
        cache, mixers = get_format(self.cache), [layer.mixer for layer in config.layers]
        layouts = [PageLayout(cache, mixer.kv_heads, mixer.head_dim, self.page_size) for mixer in mixers]
        return layouts, [
            select_attention(self.route, layout, mixer.heads, tiles=self.tiles)
            for layout, mixer in zip(layouts, mixers, strict=True)
        ]


class Engine:
    """Use from one thread at a time. The pool is allocated by the first `generate`."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.layouts, self.attentions = settings.for_layers(model.config)
        self.weights = Weights.of(model.decoder)
        self.step = make_step(self.attentions)
        self._pages = pages_for(settings.max_tokens, settings.page_size)
        self._state: State | None = None

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        cache: str | CacheFormat = Settings.cache,
        page_size: int = Settings.page_size,
        dtype: str | None = None,
        route: str = Settings.route,
        max_tokens: int | None = None,
        seed: int = Settings.seed,
        tiles: Tiles | None = None,
        chunk: int = Settings.chunk,
    ) -> Self:
        """Loads a preset, a hub id or a folder.

        Args:
            cache: The format of cached keys and values, by name or as a value.
            page_size: Tokens per page.
            dtype: Of weights and activations: `float32` (the default on a CPU) or `bfloat16` (on a GPU).
            route: `auto`, `reference` or `hopper`.
            max_tokens: The pool's size over all requests, rounded up to whole pages; 8,192 by default.
            seed: Draws a preset's random weights, and is the default seed of `generate`.
            tiles: The attention kernel's tile sizes, in place of its defaults.
            chunk: The most prompt tokens in one step.
        """
        max_tokens = Settings.max_tokens if max_tokens is None else max_tokens
        settings = Settings(get_format(cache), page_size, route, tiles, max_tokens, chunk, seed)
        settings.for_layers(load_config(source))  # Refuse bad settings before gigabytes are read.
        return cls(load_model(source, dtype, seed), settings)

    def replace(self, **settings: Any) -> Self:
        """An engine on the same weights, with another `cache`, `page_size`, `route`, `tiles`, `max_tokens`, ..."""
        return type(self)(self.model, replace(self.settings, **settings))

    @property
    def model_name(self) -> str:
        return self.model.name

    @property
    def weights_origin(self) -> str:
        return self.model.weights_origin

    @property
    def dtype(self) -> str:
        return self.model.dtype

    @property
    def cache_name(self) -> str:
        return self.layouts[0].format.name

    @property
    def page_size(self) -> int:
        return self.settings.page_size

    @property
    def max_tokens(self) -> int:
        return self._pages * self.page_size

    @property
    def route(self) -> str:
        """The route that runs: never `auto`."""
        return self.attentions[0].route

    @property
    def kernel_name(self) -> str:
        attention = self.attentions[0]
        unfused = attention.route != "reference" and not attention.fuses_append(self.layouts[0])
        return attention.name + "+xla_append" * unfused

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers and KV heads."""
        return sum(layout.kv_heads * layout.format.bytes_per_token(layout.head_dim) for layout in self.layouts)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.model.tokenizer is None:
            raise InputError(f"{self.model_name} has no tokenizer.json, so it takes token ids but no text")
        return self.model.tokenizer

    def empty_state(self, pages: int) -> State:
        return State.of(PagedCache.empty(layout, pages) for layout in self.layouts)

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        chat: bool = False,
    ) -> list[Answer]:
        """Continues each prompt (text or token ids) to an end token or the limit. Greedy by default.

        `seed` is one for all prompts or one for each; the same prompt and seed give the same answer. With `chat`,
        each prompt is a user's message and goes through the model's chat template. If any prompt is refused, none runs.
        """
        if isinstance(prompts, str):
            raise InputError("prompts must be a list; for one prompt, write [prompt]")
        require_count("max_new_tokens", max_new_tokens)
        sampling = Sampling(temperature, top_k, top_p)
        encoded = [self._encode(f"prompt {i}", prompt, chat) for i, prompt in enumerate(prompts)]
        for i, ids in enumerate(encoded):
            self._check(f"prompt {i}", ids, max_new_tokens)
        seed = self.settings.seed if seed is None else seed
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(encoded)
        if len(seeds) != len(encoded):
            raise InputError(f"{len(seeds)} seeds for {len(encoded)} prompts; give one for all or one for each")
        requests = [
            Request(ids, max_new_tokens, replace(sampling, key=request_key(seed, ids)))
            for ids, seed in zip(encoded, seeds, strict=True)
        ]
        self._run(requests)
        return [self._answer(request) for request in requests]

    def _run(self, requests: Sequence[Request]) -> None:
        scheduler = Scheduler(requests, self._pages, self.page_size, self.settings.chunk, self.model.end_tokens)
        table_pages = min(self._pages, pages_for(self.model.config.max_positions, self.page_size))
        # An interrupt can leave the state half donated, so the engine holds none while steps run.
        state, self._state = self._state or self.empty_state(self._pages), None
        unread = None
        while (plan := scheduler.plan()) or unread:
            dispatched = None
            if plan:
                outputs, state = self.step(self.weights, state, pack(plan.spans, plan.width, table_pages))
                outputs.tokens.copy_to_host_async()
                dispatched = plan, outputs.tokens
            if unread:  # Waits for the step before, while the device has this one to go on with.
                scheduler.record(unread[0], unread[1].tolist())
            unread = dispatched
        self._state = state

    def _encode(self, label: str, prompt: Prompt, chat: bool) -> list[int]:
        if isinstance(prompt, str):
            if chat and prompt:  # The template writes its own start token.
                return self.tokenizer.encode(self.tokenizer.render_chat([{"role": "user", "content": prompt}]))
            return self.tokenizer.encode(prompt, special_tokens=True) if prompt else []
        if chat:
            raise InputError(f"{label} is not text, which chat=True needs")
        ids = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
        if not isinstance(ids, list | tuple | range) or not all(isinstance(token, Integral) for token in ids):
            raise InputError(f"{label} must be text or a list of token ids")
        return [int(token) for token in ids]

    def _check(self, label: str, ids: Sequence[int], max_new_tokens: int) -> None:
        if not ids:
            raise InputError(f"{label} is empty; give at least one token")
        config = self.model.config
        if outside := [token for token in ids if not 0 <= token < config.vocab]:
            raise InputError(f"{label} has id {outside[0]}, outside the vocabulary (0 to {config.vocab - 1})")
        needed = Request(ids, max_new_tokens).tokens_needed
        need = f"{label} ({len(ids)} tokens, {max_new_tokens} new) needs {needed} positions"
        if needed > config.max_positions:
            raise InputError(f"{need}, but {self.model_name} has {config.max_positions}; shorten it or max_new_tokens")
        if needed > self.max_tokens:
            raise InputError(f"{need}, but the pool holds {self.max_tokens}; raise max_tokens or shorten the request")

    def _answer(self, request: Request) -> Answer:
        assert request.finish is not None
        shown = request.answer[:-1] if request.finish == "end" else request.answer
        text = self.model.tokenizer.decode(shown) if self.model.tokenizer else ""
        return Answer(text, request.answer, list(request.prompt), request.finish)
