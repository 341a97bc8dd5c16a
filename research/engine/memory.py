"""Where the device's memory goes, worked out from shapes before anything is allocated."""

import functools
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from models import Decoder, ModelConfig, load_config
from models.config import LayerConfig
from models.model import DTYPES
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat
from research.engine.batch import PREFILL_ROWS, SLOTS, SPAN_ROWS, padded_spans
from research.engine.device import GIB, MIB, Budget, card_budget, claim_device
from research.engine.pages import pages_for
from research.engine.settings import Settings

_LOGIT_COPIES = 6  # The logits and the temporaries of sorting them, for top-k and top-p.
_WORKSPACE = 64 * MIB  # A GPU's matrix library, and the partial results of attention's splits.


class DoesNotFit(InputError):
    """The memory plan refuses it."""


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. The pool may have what the weights, the states and the scratch leave of the budget."""

    budget: Budget
    dtype: str
    weights: int
    states: int
    scratch: int
    page_size: int
    page_bytes: int
    """Over all layers."""

    @property
    def fixed(self) -> int:
        return self.weights + self.states + self.scratch

    @property
    def pages(self) -> int:
        """The largest pool."""
        return max(self.budget.usable - self.fixed, 0) // self.page_bytes

    def sequences(self, context: int) -> int:
        """How many of this length the largest pool holds."""
        return self.pages // pages_for(context, self.page_size)

    def largest_context(self, sequences: int = 1) -> int:
        return self.pages // sequences * self.page_size

    def require(self, lengths: Sequence[int]) -> int:
        """The pages that sequences of these lengths take. Raises `DoesNotFit` if there are fewer."""
        pages = sum(pages_for(length, self.page_size) for length in lengths)
        if pages <= self.pages:
            return pages
        pool, each = pages * self.page_bytes, f" for each of {len(lengths)} sequences" * (len(lengths) > 1)
        need = "1 token needs" if sum(lengths) == 1 else f"{sum(lengths):,} tokens need"
        raise DoesNotFit(
            f"{need} {self.fixed + pool:,} bytes ({_size(self.weights)} of weights, "
            f"{_size(pool)} of pages, {_size(self.scratch + self.states)} of scratch), but {self.budget.name} allows "
            f"{self.budget.usable:,}; the largest context that fits is {self.largest_context(len(lengths)):,}{each}"
        )


def plan_memory(
    source: str | os.PathLike[str],
    *,
    cache: str | CacheFormat = Settings.cache,
    page_size: int = Settings.page_size,
    dtype: str | None = None,
    memory: str | int | None = None,
    chunk: int | None = None,
) -> MemoryPlan:
    """For this device, or for a card of size `memory`. It reads no weights, and JAX's backend need not start."""
    settings = Settings(cache, page_size, chunk=chunk)
    return plan_for(load_config(source), dtype, settings, claim_device() if memory is None else card_budget(memory))


def plan_pool(config: ModelConfig, dtype: str | None, settings: Settings) -> tuple[MemoryPlan, int]:
    """The plan of an engine on this device, and the pages of its pool. They must fit `memory` and the device."""
    device = plan_for(config, dtype, settings, claim_device())
    plan = device if settings.memory is None else replace(device, budget=card_budget(settings.memory))
    tokens = settings.max_tokens or Settings.DEFAULT_TOKENS
    if settings.memory is not None and settings.max_tokens is None:
        most = SLOTS * pages_for(config.max_positions, plan.page_size)  # More than this could never be in use.
        card = device.pages if device.budget.gpu else most  # A computer's memory is not ours to fill.
        tokens = max(min(plan.pages, most, card), 1) * plan.page_size
    plan.require([tokens])
    return min(plan, device, key=lambda plan: plan.pages), device.require([tokens])


def plan_for(config: ModelConfig, dtype: str | None, settings: Settings, budget: Budget) -> MemoryPlan:
    dtype = ("bfloat16" if budget.gpu else "float32") if dtype is None else dtype
    if dtype not in DTYPES:
        raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    sizes, itemsize = _weight_sizes(config), jnp.dtype(dtype).itemsize
    # XLA tunes a matrix product on operands of its own, and a weight is drawn or read in 32 bits, then converted.
    step = step_scratch(config, settings.chunk_for(budget.gpu), settings.page_size)
    scratch = max(step + max(sizes) * itemsize, max(sizes) * 4) + _WORKSPACE * budget.gpu
    page_bytes = sum(layout.page_bytes for layout in settings.layouts(config))
    return MemoryPlan(budget, dtype, sum(sizes) * itemsize, 4 * SLOTS, scratch, settings.page_size, page_bytes)


def step_scratch(config: ModelConfig, chunk: int, page_size: int) -> int:
    """A bound on the temporaries, inputs and outputs of the largest step, counted in 32 bits."""
    prefill = padded_spans(pages_for(max(chunk, PREFILL_ROWS), SPAN_ROWS), SPAN_ROWS)  # No wider span has more rows.
    spans, rows = max(prefill, SLOTS), prefill * SPAN_ROWS
    layer = 3 * max(_heads_width(layer) + layer.feed_forward.width for layer in config.layers) * rows
    layer += 2 * max(map(_heads_width, config.layers)) * spans * SPAN_ROWS  # The reference route pads every span.
    sampling = spans * config.vocab * _LOGIT_COPIES
    tables = spans * pages_for(config.max_positions, page_size)
    return 4 * (max(layer, sampling) + 4 * (rows * config.hidden + tables))


def _heads_width(layer: LayerConfig) -> int:
    return (layer.mixer.heads + 2 * layer.mixer.kv_heads) * layer.mixer.head_dim


@functools.cache
def _weight_sizes(config: ModelConfig) -> list[int]:
    """The values in each weight. Only one layer of each kind is traced, since tracing all takes seconds."""

    def sizes(module: nnx.Module) -> list[int]:
        return [math.prod(leaf.shape) for leaf in jax.tree.leaves(module)]

    counts = Counter(config.layers)
    decoder = nnx.eval_shape(lambda: Decoder(replace(config, layers=tuple(counts)), jnp.float32, nnx.Rngs(0)))
    layers = zip(decoder.layers, counts.values(), strict=True)
    return sizes(decoder.vocabulary) + [size for layer, count in layers for size in sizes(layer) * count]


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"
