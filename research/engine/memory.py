"""Where the device's memory goes, worked out from shapes before anything is allocated."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from models import ModelConfig, load_config
from models.config import FeedForwardConfig, GdnConfig, LayerConfig, MoeConfig
from models.drafters import Drafter
from models.model import load_packing, require_dtype
from models.quantized.packing import NONE, Packing
from pallas_kernels.attention import PageLayout
from pallas_kernels.attention.hopper import prefill as hopper_prefill
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, Codec
from research.engine.batch import PREFILL_ROWS, SLOTS, SPAN_ROWS, padded_spans
from research.engine.checkpoints import copies_per_step
from research.engine.device import GIB, MIB, Budget, card_budget, claim_device
from research.engine.pages import pages_for
from research.engine.sampling import require_count
from research.engine.settings import Settings
from research.engine.speculation.setup import planned_drafter
from research.engine.states import Layout
from research.engine.weight_sizes import WeightSizes
from research.smoothing import smoothing_bytes

_LOGIT_COPIES = 6  # The logits and the temporaries of sorting them, for top-k and top-p.
_WORKSPACE = 64 * MIB  # A GPU's matrix library, and the partial results of attention's splits.
_EXPERT_PADDING = 64  # The rows that may fill up each expert's last block.


class DoesNotFit(InputError):
    """The memory plan refuses it."""


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. The pool may have what the weights, the states and the scratch leave of the budget."""

    budget: Budget
    dtype: str
    weights: int
    scratch: int
    page_size: int
    page_bytes: int
    """Over all layers, a drafter's too."""
    sequence_bytes: int
    """One sequence's GDN states and 16-bit tokens, over all layers."""
    slots: int
    """The requests that can run at once. The methods below count a state for each further sequence."""

    @property
    def states(self) -> int:
        return 4 * SLOTS + self.slots * self.sequence_bytes

    @property
    def checkpoint_bytes(self) -> int:
        """A sequence's states and its unfinished page. Without states there are no checkpoints."""
        return self.sequence_bytes and self.sequence_bytes + self.page_bytes

    @property
    def fixed(self) -> int:
        return self.weights + self.states + self.scratch

    @property
    def pages(self) -> int:
        """The largest pool."""
        return max(self.budget.usable - self.fixed, 0) // self.page_bytes

    def sequences(self, context: int) -> int:
        """How many of this length fit, with their pages and their states."""
        require_count("context", context)
        pages, room = pages_for(context, self.page_size), self.budget.usable - replace(self, slots=0).fixed
        return min(self.pages // pages, max(room, 0) // (pages * self.page_bytes + self.sequence_bytes))

    def largest_context(self, sequences: int = 1) -> int:
        require_count("sequences", sequences)
        return self._running(sequences).pages // sequences * self.page_size

    def require(self, lengths: Sequence[int]) -> int:
        """The pages that sequences of these lengths take. Raises `DoesNotFit` if there are fewer."""
        pages, plan = sum(pages_for(length, self.page_size) for length in lengths), self._running(len(lengths))
        if pages <= plan.pages:
            return pages
        pool, each = pages * self.page_bytes, f" for each of {len(lengths)} sequences" * (len(lengths) > 1)
        need = "1 token needs" if sum(lengths) == 1 else f"{sum(lengths):,} tokens need"
        states = plan.slots * self.sequence_bytes
        slots = f"{_size(states)} of states for max_requests={plan.slots}, " * bool(states)
        raise DoesNotFit(
            f"{need} {plan.fixed + pool:,} bytes ({_size(self.weights)} of weights, {_size(pool)} of pages, "
            f"{slots}{_size(self.scratch + plan.states - states)} of scratch), but {self.budget.name} allows "
            f"{self.budget.usable:,}; the largest context that fits is {self.largest_context(len(lengths)):,}{each}"
        )

    def _running(self, sequences: int) -> "MemoryPlan":
        return replace(self, slots=max(self.slots, sequences))


def plan_memory(
    source: str | os.PathLike[str],
    *,
    weights: str | None = NONE,
    cache: str | Codec | CacheFormat = Settings.cache,
    page_size: int = Settings.page_size,
    dtype: str | None = None,
    memory: str | int | None = None,
    chunk: int | None = None,
    state_dtype: str = Settings.state_dtype,
    max_requests: int | None = None,
    spec: str | Drafter | None = None,
    draft_len: int | str | None = None,
    spec_source: str | os.PathLike[str] | None = None,
    sink: int | None = None,
    recent: int | None = None,
) -> MemoryPlan:
    """For this device, or for a card of size `memory`. It reads no weights, and JAX's backend need not start."""
    settings = Settings(cache, page_size, chunk=chunk, state_dtype=state_dtype, max_requests=max_requests)
    settings = replace(settings, spec=spec, draft_len=draft_len, spec_source=spec_source, sink=sink, recent=recent)
    config, budget = load_config(source), claim_device() if memory is None else card_budget(memory)
    packing = load_packing(source, weights)
    drafter = planned_drafter(settings, os.fspath(source), config, resolve_dtype(dtype, budget), packing)
    return plan_for(config, dtype, settings, budget, drafter, packing)


def plan_pool(
    config: ModelConfig,
    dtype: str | None,
    settings: Settings,
    drafter: Drafter | None = None,
    packing: Packing | None = None,
) -> tuple[MemoryPlan, int]:
    """The plan of an engine on this device, and the pages of its pool. They must fit `memory` and the device."""
    device = plan_for(config, dtype, settings, claim_device(), drafter, packing)
    plan = device if settings.memory is None else replace(device, budget=card_budget(settings.memory))
    tokens = settings.max_tokens or Settings.DEFAULT_TOKENS
    fill = settings.memory is not None and settings.max_tokens is None
    if plan.sequence_bytes and settings.max_requests is None:
        # States take what the pool leaves, or up to half of the room that it is to fill.
        room = min(plan.pages, device.pages)
        spare = room // 2 if fill else room - pages_for(tokens, plan.page_size)
        slots = min(1 + max(spare, 0) * plan.page_bytes // plan.sequence_bytes, Settings.DEFAULT_STATES)
        plan, device = replace(plan, slots=slots), replace(device, slots=slots)
    if fill:
        most = plan.slots * pages_for(config.max_positions, plan.page_size)  # More than this could never be in use.
        card = device.pages if device.budget.gpu else most  # A computer's memory is not ours to fill.
        tokens = max(min(plan.pages, most, card), 1) * plan.page_size
    plan.require([tokens])
    return min(plan, device, key=lambda plan: plan.pages), device.require([tokens])


def resolve_dtype(dtype: str | None, budget: Budget) -> str:
    dtype = ("bfloat16" if budget.gpu else "float32") if dtype is None else dtype
    require_dtype(dtype)
    return dtype


def plan_for(
    config: ModelConfig,
    dtype: str | None,
    settings: Settings,
    budget: Budget,
    drafter: Drafter | None = None,
    packing: Packing | None = None,
) -> MemoryPlan:
    dtype = resolve_dtype(dtype, budget)
    weights, layouts = WeightSizes.of(config, dtype, packing, drafter), settings.layouts(config, dtype)
    step = step_scratch(config, settings.chunk_for(budget.gpu), settings.page_size)
    step += _kept_scratch(config, layouts, settings.chunk_for(budget.gpu))
    if budget.gpu:
        step += max((hopper_prefill.scratch_bytes(one) for one in layouts if isinstance(one, PageLayout)), default=0)
    scratch = max(step + weights.operand, weights.loading) + _WORKSPACE * budget.gpu
    page_bytes = sum(layout.page_bytes for layout in layouts if isinstance(layout, PageLayout))
    sequence_bytes = sum(layout.slot_bytes for layout in layouts)
    slots = int(settings.max_requests or (1 if sequence_bytes else SLOTS))
    if drafter is not None:
        width, layout = settings.round_width(drafter), settings.draft_layout(drafter, config, dtype)
        if not (settings.max_requests or sequence_bytes):  # A round then has no more rows than a decode step.
            slots = SLOTS // padded_spans(width, 1)
        spans = padded_spans(int(settings.max_requests or max(slots, Settings.DEFAULT_STATES)), 1)
        scratch += _drafting_scratch(config, drafter, settings.chunk_for(budget.gpu), settings.page_size, spans, width)
        scratch, page_bytes = scratch + spans * layout.slot_bytes, page_bytes + layout.page_bytes
    held = weights.held + smoothing_bytes(config, settings.format.calibration)
    plan = MemoryPlan(budget, dtype, held, scratch, settings.page_size, page_bytes, sequence_bytes, slots)
    if not settings.checkpoints(size := plan.checkpoint_bytes):
        return plan
    # The checkpoints of two steps are in transit at once, and a step's last prompt may bring both a restore and a save.
    return replace(plan, scratch=scratch + 2 * (copies_per_step(size) + 1) * size)


def step_scratch(config: ModelConfig, chunk: int, page_size: int) -> int:
    """A bound on the temporaries, inputs and outputs of the largest step, counted in 32 bits."""
    prefill = padded_spans(pages_for(max(chunk, PREFILL_ROWS), SPAN_ROWS), SPAN_ROWS)  # No wider span has more rows.
    spans, rows = max(prefill, SLOTS), prefill * SPAN_ROWS
    layer = max(
        3 * _heads_width(layer) * rows + _feed_forward_values(layer.feed_forward, config.hidden, rows)
        for layer in config.layers
    )
    layer += 2 * max(map(_heads_width, config.layers)) * spans * SPAN_ROWS  # The reference route pads every span.
    sampling = spans * config.vocab * _LOGIT_COPIES
    tables = spans * pages_for(config.max_positions, page_size)
    return 4 * (max(layer, sampling) + 4 * (rows * config.hidden + tables))


def _kept_scratch(config: ModelConfig, layouts: Sequence[Layout], chunk: int) -> int:
    """What 16-bit tokens add to a step: a slot for each span, and the packed tokens' result in 32 bits."""
    if not (slot := max(layout.slot_bytes for layout in layouts if isinstance(layout, PageLayout))):
        return 0
    spans = padded_spans(pages_for(max(chunk, PREFILL_ROWS), SPAN_ROWS), SPAN_ROWS)
    return max(spans, SLOTS) * slot + 4 * spans * SPAN_ROWS * max(map(_heads_width, config.layers))


def _drafting_scratch(config: ModelConfig, drafter: Drafter, chunk: int, page_size: int, spans: int, width: int) -> int:
    """What a drafter adds to `step_scratch`, if its layers are no wider than the target's."""
    rows, most = spans * width, max(chunk, PREFILL_ROWS, spans * width)
    wider = step_scratch(config, most, page_size) - step_scratch(config, chunk, page_size)
    tapped = 2 * most * (len(drafter.taps) + 1) * config.hidden
    logs = rows * sum(_heads_width(layer) for layer in config.layers if isinstance(layer.mixer, GdnConfig))
    logits = max(rows - SLOTS, 0) * config.vocab * _LOGIT_COPIES
    history = 4 * spans * config.max_positions
    return wider + 4 * (tapped + logs + logits + history)


def _heads_width(layer: LayerConfig) -> int:
    if isinstance(mixer := layer.mixer, GdnConfig):
        return mixer.channels + mixer.outputs
    return (mixer.heads + 2 * mixer.kv_heads) * mixer.head_dim


def _feed_forward_values(config: FeedForwardConfig | MoeConfig, hidden: int, rows: int) -> int:
    if isinstance(config, FeedForwardConfig):
        return 3 * config.width * rows
    # Each choice of an expert has its input, its activations and its result, and is ranked among the others.
    choices = rows * config.top
    grouped = (choices + config.experts * _EXPERT_PADDING) * (2 * hidden + 3 * config.width)
    return grouped + 2 * choices * config.experts + 3 * config.shared_width * rows


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.1f} MiB"
