"""A model, a cache format and a route, put together."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self, TypeGuard

from models import Model, Tokenizer, load_config, load_model
from models.config import GdnConfig
from models.drafters import Drafter
from models.model import load_packing
from models.quantized.packing import NONE, weights_name
from pallas_kernels.attention import Attention, AttentionCall, PageLayout, Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, Codec, get_format
from pallas_kernels.gdn import Gdn
from pallas_kernels.matmul import Matmul
from pallas_kernels.own import Kernel, OwnKernels
from research.engine.batch import padded_spans
from research.engine.burst import BurstScheduler
from research.engine.checkpoints import copies_per_step
from research.engine.device import claim_device, parse_size, use_compilation_cache
from research.engine.loop import Loop
from research.engine.memory import plan_pool, resolve_dtype
from research.engine.pages import pages_for
from research.engine.request import Answer, Prompt, Request, checked_ids, require_room
from research.engine.sampling import Sampling, request_key, require_count, require_flag
from research.engine.scheduler import Hybrid, Scheduler
from research.engine.settings import Settings
from research.engine.speculation.setup import Speculation, loaded_drafter, planned_drafter
from research.engine.states import reserve_host_memory
from research.engine.step import State, Weights, make_step
from research.smoothing import calibrate


class Engine:
    """Use from one thread at a time. The pool is allocated by the first step."""

    def __init__(self, model: Model, settings: Settings, drafter: Drafter | None = None) -> None:
        """`drafter` is the one that `settings` names, if it is loaded already."""
        self.model, self.settings = model, settings
        planned = drafter or planned_drafter(settings, model.name, model.config, model.dtype, model.packing)
        self.memory, self.pages = plan_pool(model.config, model.dtype, settings, planned, model.packing)
        self.table_pages = min(self.pages, pages_for(model.config.max_positions, settings.page_size))
        self.layouts, self.mixers = settings.layouts(model.config, model.dtype), settings.mixers(model.config)
        self._attention = next(mixer for mixer in self.mixers if isinstance(mixer, Attention))
        self._page_layout = next(layout for layout in self.layouts if isinstance(layout, PageLayout))
        self.format = settings.format
        self.calibrated = calibrate(model, self.format.calibration)
        self.weights = Weights.of(model.decoder.smoothed(self.calibrated.layers))
        self.kernels = OwnKernels.of(settings.kernels)
        self.matmul = Matmul(self.route, profile=self._attention.profile, own=self.kernels.matmul)
        self.step = make_step(self.mixers, model.end_tokens, self.matmul, settings.steps_per_dispatch)
        if gpu := claim_device().gpu:
            use_compilation_cache()
        self.chunk = settings.chunk_for(gpu)
        self.prefill_width = self._attention.prefill_width(self._page_layout)
        hybrid = None
        if size := self.memory.checkpoint_bytes:
            exact = self.route == "reference" and any(isinstance(mixer, Gdn) for mixer in self.mixers)
            hybrid = Hybrid(settings.checkpoints(size), copies_per_step(size), exact)
            if gpu and hybrid.checkpoints:
                reserve_host_memory(parse_size("checkpoint_memory", settings.checkpoint_memory))
        self.drafter = drafter or loaded_drafter(settings, model)
        self.speculation = self.drafter and Speculation(
            self.drafter, model, self.weights, settings, self.mixers, self.matmul
        )
        plain = partial(BurstScheduler, settings.steps_per_dispatch) if settings.steps_per_dispatch > 1 else Scheduler
        scheduler = partial(
            self.speculation.scheduler if self.speculation else plain,
            *(self.pages, settings.page_size, self.chunk, settings.prompt_cache, self.prefill_width),
            *(self.max_requests, settings.closing_call, hybrid),
        )
        empty = self.speculation.empty_state if self.speculation else State.empty
        self._loop = Loop(scheduler, partial(empty, self.layouts, self.pages, self.max_requests), self.table_pages)

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        weights: str | None = NONE,
        cache: str | Codec | CacheFormat = Settings.cache,
        page_size: int = Settings.page_size,
        dtype: str | None = None,
        route: str = Settings.route,
        max_tokens: int | None = None,
        seed: int = Settings.seed,
        tiles: Tiles | None = None,
        chunk: int | None = None,
        memory: str | int | None = None,
        prompt_cache: bool = Settings.prompt_cache,
        state_dtype: str = Settings.state_dtype,
        max_requests: int | None = None,
        checkpoint_memory: str | int = Settings.checkpoint_memory,
        closing_call: bool = Settings.closing_call,
        spec: str | Drafter | None = None,
        draft_len: int | str | None = None,
        spec_source: str | os.PathLike[str] | None = None,
        steps_per_dispatch: int = Settings.steps_per_dispatch,
        profile: str | os.PathLike[str] = Settings.profile,
        sink: int | None = None,
        recent: int | None = None,
        kernels: Mapping[str, Kernel] | OwnKernels | None = None,
    ) -> Self:
        """Loads a preset, a hub id or a folder.

        Args:
            weights: The format that the model's matrices are quantized to as they load: `q8`, `q5`, `q4` or `ternary`.
                With `none` they are as the checkpoint has them.
            cache: The format of cached keys and values, by name, as a .yaml file or as a value.
            page_size: Tokens per page.
            dtype: Of weights and activations: `float32` (the default on a CPU) or `bfloat16` (on a GPU).
            route: `auto`, `reference`, `hopper` or `portable`.
            max_tokens: The pool's size over all requests, rounded up to whole pages. By default it is 8,192, or
                all that `memory` has room for.
            seed: Draws a preset's random weights, and is the default seed of `generate`.
            tiles: The attention kernel's tile sizes, in place of its defaults.
            chunk: The most prompt tokens in one step: by default 2,048 on a GPU and 512 on a CPU.
            memory: The size of a card that the engine must fit, such as `24GiB`.
            prompt_cache: Whether requests share the pages of equal prefixes.
            state_dtype: Of a hybrid model's GDN states: `float32` or `float16`.
            max_requests: The most that run at once: by default 256, but 16 or as many as fit if each has a state
                that is allocated with the pool: in a hybrid model, or with tokens kept in 16 bits.
            checkpoint_memory: The host memory in which the prompt cache keeps those states.
            closing_call: Whether a prompt's last token rides in its last prefill step. If not, it is decoded.
            spec: The drafter for speculative decoding: `none`, `ngram`, `mtp`, `dflash`, `dflash2` or a `Drafter`.
            draft_len: The tokens that a round drafts: 1 to 15, or `auto`. By default the drafter's own choice.
            spec_source: The drafter's checkpoint, as a hub id or a folder.
            steps_per_dispatch: The decode steps that the device runs in a row: 1 to 64, and 1 with a drafter.
            profile: Calibrated routes and tiles: `auto` for the card's own, if it has one, `none`, or a file.
            sink: How many of a sequence's first tokens a quantized cache keeps in 16 bits. By default the format's own.
            recent: The same for the most recent tokens.
            kernels: Functions of your own for `attention`, `gdn` or `matmul`, which run the calls that they serve.
        """
        settings = Settings(
            *(get_format(cache), page_size, route, tiles, max_tokens, chunk, seed, memory, prompt_cache),
            *(state_dtype, max_requests, checkpoint_memory, closing_call, spec, draft_len, spec_source),
            *(steps_per_dispatch, profile, sink, recent),
            kernels=kernels,
        )
        config, packing = load_config(source), load_packing(source, weights)
        # Refuse before gigabytes are read, and claim the card before JAX starts.
        drafter = planned_drafter(settings, os.fspath(source), config, resolve_dtype(dtype, claim_device()), packing)
        plan_pool(config, dtype, settings, drafter, packing)
        settings.mixers(config)
        return cls(load_model(source, dtype, seed, weights), settings)

    def replace(self, **settings: Any) -> Self:
        """An engine on the same weights, with another `cache`, `page_size`, `route`, `tiles`, `max_tokens`, ..."""
        names = [field.name for field in fields(Settings)]
        if unknown := [name for name in settings if name not in names]:
            raise InputError(f"replace cannot change {unknown[0]!r}; choose from {', '.join(names)}")
        old = self.settings
        if settings.get("spec", old.spec) != old.spec:
            settings = {"spec_source": None} | settings
        new = replace(old, **settings)
        same_drafter = (new.spec, new.spec_source) == (old.spec, old.spec_source)
        engine = type(self)(self.model, new, self.drafter if same_drafter else None)
        if self.speculation and engine.speculation:
            engine.speculation.share_programs(self.speculation)
        return engine

    @property
    def model_name(self) -> str:
        return self.model.name

    @property
    def weights_origin(self) -> str:
        return self.model.weights_origin

    @property
    def weights_name(self) -> str:
        """`none`, or the weight format, which may be that of a published checkpoint."""
        return weights_name(self.model.packing)

    @property
    def dtype(self) -> str:
        return self.model.dtype

    @property
    def cache_name(self) -> str:
        return self.format.name

    @property
    def page_size(self) -> int:
        return self.settings.page_size

    @property
    def max_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def max_requests(self) -> int:
        return self.memory.slots

    @property
    def draft_len(self) -> int | str | None:
        """None without a drafter."""
        return self.drafter and self.settings.draft_len_for(self.drafter)

    @property
    def route(self) -> str:
        """The route that runs: never `auto`."""
        return self._attention.route

    @property
    def profile_name(self) -> str | None:
        """The device profile in use, with a hash of its choices."""
        return self._attention.profile.name

    @property
    def kernel_name(self) -> str:
        """The attention kernel of a decode step."""
        return self.attention_kernel_name()

    @property
    def prefill_kernel_name(self) -> str:
        return self.attention_kernel_name(prefill=True)

    def attention_kernel_name(self, prefill: bool = False, batch: int = 1) -> str:
        """A profile may choose it by the batch. Where layers or a drafter's rounds differ, all, with spaces between."""
        attention, width = self._attention, self.prefill_width if prefill else 1
        layouts = {one for one in self.layouts if isinstance(one, PageLayout)}
        unfused = attention.route != "reference" and not all(map(attention.fuses_append, layouts))
        spans = -(-self.chunk // width) if prefill else batch
        names = (
            attention.kernel(AttentionCall(pages, layer.mixer.heads, rows, layer.mixer.window), spans)
            for rows in self._widths(prefill)
            for layer, pages in zip(self.model.config.layers, self.layouts, strict=True)
            if isinstance(pages, PageLayout) and not isinstance(layer.mixer, GdnConfig)
        )
        return " ".join(dict.fromkeys(names)) + "+xla_append" * unfused

    def gdn_kernel_name(self, prefill: bool = False, batch: int = 1) -> str | None:
        """None for a model without GDN."""
        gdn = next((mixer for mixer in self.mixers if isinstance(mixer, Gdn)), None)
        if gdn is None:
            return None
        dtype, spans = self.settings.state_dtype, padded_spans(batch, 1)
        return " ".join(dict.fromkeys(gdn.kernel(dtype, spans, rows, prefill) for rows in self._widths(prefill)))

    def _widths(self, prefill: bool) -> list[int]:
        """A kernel of one's own may serve a decode step and not a drafter's round."""
        if prefill:
            return [self.prefill_width]
        return [1, self.settings.round_width(self.drafter)] if self.drafter and any(self.kernels) else [1]

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers and KV heads. A drafter adds its own, and 4 for the token."""
        return self.memory.page_bytes // self.page_size

    @property
    def state_bytes_per_sequence(self) -> int:
        """GDN states and tokens kept in 16 bits, over all layers."""
        return self.memory.sequence_bytes

    @property
    def tokenizer(self) -> Tokenizer:
        if self.model.tokenizer is None:
            raise InputError(f"{self.model_name} has no tokenizer.json, so it takes token ids but no text")
        return self.model.tokenizer

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._loop.requests)

    @property
    def compile_s(self) -> float:
        """The time spent so far on dispatching the first step of each shape."""
        return sum(self._loop.compile_s.values())

    def empty_state(self, pages: int, slots: int = 1) -> State:
        return State.empty(self.layouts, pages, slots)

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
        ignore_end: bool = False,
    ) -> list[Answer]:
        """Continues each prompt (text or token ids) to an end token or the limit. Greedy by default.

        `seed` is one for all prompts or one for each; the same prompt and seed give the same answer. With `chat`,
        each prompt is a user's message and goes through the model's chat template. With `ignore_end`, only the limit
        stops an answer. If any prompt is refused, none runs.
        """
        if not _is_list(prompts):
            raise InputError(f"prompts must be a list, not {type(prompts).__name__}; for one prompt, write [prompt]")
        prompts, sampling = list(prompts), Sampling(temperature, top_k, top_p)
        seeds: list[Any] = list(seed) if _is_list(seed) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(f"{len(seeds)} seeds for {len(prompts)} prompts; give one for all or one for each")
        requests = [
            self._request(f"prompt {i}", prompt, max_new_tokens, sampling, seeds[i], chat, ignore_end)
            for i, prompt in enumerate(prompts)
        ]
        try:
            for request in requests:
                self._loop.add(request)
            for request in requests:
                while not request.finish:
                    self.advance()
        finally:  # After an interrupt, nobody could collect them.
            for request in requests:
                self.cancel(request)
        return [self.answer(request) for request in requests]

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
        ignore_end: bool = False,
    ) -> Request:
        """Queues one prompt, with the options of `generate`. It runs as `advance` is called."""
        sampling = Sampling(temperature, top_k, top_p)
        request = self._request("the prompt", prompt, max_new_tokens, sampling, seed, chat, ignore_end)
        self._loop.add(request)
        return request

    def advance(self) -> list[Request]:
        """Dispatches a step and reads the one before it. Returns the requests whose `ids` grew."""
        runner = self.speculation or self
        return self._loop.advance(runner.step, runner.weights)

    def cancel(self, request: Request) -> None:
        """Frees its pages at once. It keeps the tokens that it has; a finished request is left as it is."""
        self._loop.cancel(_checked_request(request))

    def answer(self, request: Request) -> Answer:
        """What a request has said so far."""
        ids, finish = list(_checked_request(request).ids), request.finish
        text = self.model.tokenizer.decode(ids[:-1] if finish == "end" else ids) if self.model.tokenizer else ""
        counts = request.cached_tokens, request.preemptions, list(request.rounds)
        return Answer(text, ids, list(request.prompt_ids), finish, *counts)

    def free_pool(self) -> None:
        """Gives back the pool's memory, and so empties the prompt cache. Unfinished requests will be recomputed."""
        self._loop.restart()

    def _request(
        self, label: str, prompt: Prompt, limit: int, sampling: Sampling, seed: int | None, chat: bool, ignore_end: bool
    ) -> Request:
        require_count("max_new_tokens", limit)
        require_flag("chat", chat)
        require_flag("ignore_end", ignore_end)
        ids = checked_ids(label, self._encode(label, prompt, chat), self.model)
        sampling = replace(sampling, key=request_key(self.settings.seed if seed is None else seed, ids))
        request = Request(ids, limit, sampling, frozenset() if ignore_end else self.model.end_tokens)
        require_room(label, request, self.model, self.max_tokens)
        return request

    def _encode(self, label: str, prompt: Prompt, chat: bool) -> Prompt:
        if not isinstance(prompt, str):
            if chat:
                raise InputError(f"{label} is not text, which chat=True needs")
            return prompt
        return self.tokenizer.encode_prompt(prompt, chat) if prompt else []


def _checked_request(request: object) -> Request:
    if not isinstance(request, Request):
        raise InputError(f"give a request that submit returned, not a value of type {type(request).__name__}")
    return request


def _is_list(value: object) -> TypeGuard[Iterable[Any]]:
    """Text, a mapping and a scalar array all pass for iterables, but none is a list of prompts or seeds."""
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping) and getattr(value, "ndim", 1) > 0
