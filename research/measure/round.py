"""Wall time of a round of speculation at a given depth, host included, and where it goes."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from models.drafters import Drafter, Drafts, Proposal, Round, Seen
from models.drafters.interface import Pages
from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.batch import padded_spans
from research.engine.sampling import SamplingRows, require_count
from research.engine.scheduler import Plan
from research.engine.settings import require_draft_len
from research.engine.speculation.accept import NO_DRAFT, judge
from research.engine.speculation.batch import DraftBatch, pack_drafting
from research.engine.speculation.step import DraftingStep
from research.engine.speculation.verify import verify
from research.engine.step import Flat, Outputs, State, Weights, for_device
from research.measure.depth import lay_out, random_pools, time_steps

_STRIDE = 7919  # A prime, so that the drafts of a round are distinct tokens.


@dataclass(frozen=True)
class RoundTiming:
    """A round is one program, so its parts are differences between three timed ones. Noise can make one negative."""

    ms_per_round: float
    """The median."""
    spread_ms: float
    """The interquartile range."""
    draft_ms: float | None
    """What the round loses without its drafter."""
    verify_ms: float | None
    """The target's pass alone, as far as its logits' argmax."""
    rest_ms: float | None
    """Accepting, and replaying GDN states."""
    compile_s: float


def time_round(
    engine: Engine,
    lengths: Sequence[int],
    draft_len: int,
    *,
    steps: int = 32,
    warmup: int = 4,
    seed: int = 0,
    breakdown: bool = True,
) -> RoundTiming:
    """Times greedy rounds whose rows end sequences of these lengths, on a pool of random codes as `time_decode` does.

    It is the dearest round: every draft is verified and accepted, and the rows are distinct tokens, which spread over
    a model's experts. Without `breakdown` only the whole round is compiled and timed, and its parts are None.
    """
    if (speculation := engine.speculation) is None or engine.drafter is None:
        raise InputError("a round needs a drafter; load the engine with spec=")
    for name, value, least in (("draft_len", draft_len, 1), ("steps", steps, 1), ("warmup", warmup, 1)):
        require_count(name, value, least)
    require_draft_len(draft_len)
    rng, vocab, width = np.random.default_rng(seed), engine.model.config.vocab, draft_len + 1
    spans, pages, table_pages = lay_out(engine, lengths, rng)
    if min(lengths) < width:
        raise InputError(f"a round of {draft_len} drafts needs a context of {width} or more, not {min(lengths)}")

    def next_batch(rows: int) -> DraftBatch:
        tokens = (rng.integers(vocab, size=(len(spans), 1)) + _STRIDE * np.arange(rows)) % vocab
        placed = [
            span._replace(tokens=own.tolist(), start=length - width, stop=length)
            for span, own, length in zip(spans, tokens, lengths, strict=True)
        ]
        batch = pack_drafting(Plan(placed, rows, [], drafts=draft_len), table_pages)
        count = padded_spans(len(spans), 1)  # Wide spans are padded as a prompt's, which a round's are not.
        return jax.tree.map(lambda x: x[:count], batch)

    engine.free_pool()
    slots, layers = max(engine.max_requests, len(lengths)), len(engine.layouts)
    pools = random_pools([*engine.layouts, *speculation.layout.caches], pages, slots, seed)
    pool, progress = dataclasses.replace(speculation.layout, caches=()).empty(pages, slots)
    state = State.of([*pools[:layers], pool._replace(caches=tuple(pools[layers:]))], progress)

    parts, paces = dataclasses.replace(speculation.parts, rule=_accept_all), []
    programs: list[tuple[Callable[..., Any], Drafter | None, int]] = [
        (parts, engine.drafter, 1),
        (parts, None, 1),
        (partial(_verify_alone, parts), None, width),
    ]
    for program, drafter, rows in programs if breakdown else programs[:1]:
        weights = engine.weights._replace(drafter=Flat.of(_Spread(drafter, vocab)))
        pace, state = time_steps(for_device(program), weights, state, partial(next_batch, rows), steps, warmup)
        paces.append(pace)
    whole, split = paces[0], (None, None, None)
    if breakdown:
        _, undrafted, alone = paces
        split = whole.ms - undrafted.ms, alone.ms, undrafted.ms - alone.ms
    return RoundTiming(whole.ms, whole.spread_ms, *split, sum(pace.compile_s for pace in paces))


class _Spread(Drafter):
    """Runs a drafter, if there is one, and gives a full set of drafts that depend on its own."""

    def __init__(self, inner: Drafter | None, vocab: int) -> None:
        self.inner, self.vocab = inner, vocab

    def observe(self, seen: Seen, pages: Pages) -> tuple[Float[Array, "spans width hidden"] | None, Pages]:
        return (None, pages) if self.inner is None else self.inner.observe(seen, pages)

    def draft(self, round: Round, pages: Pages) -> tuple[Drafts, Pages]:
        tokens = round.anchor[:, None] + _STRIDE * jnp.arange(1, round.length + 1)
        if self.inner is not None:
            drafts, pages = self.inner.draft(round, pages)
            tokens += drafts.tokens
        return Drafts(tokens % self.vocab), pages


def _accept_all(
    logits: Float[Array, "rows vocab"],
    positions: Int[Array, " rows"],
    sampling: SamplingRows | None,
    drafts: Int[Array, " rows"],
    proposal: Proposal | None,
) -> Int[Array, " rows"]:
    return jnp.where(drafts == NO_DRAFT, judge(logits, positions, sampling, drafts, proposal), drafts)


def _verify_alone(parts: DraftingStep, weights: Weights, state: State, batch: DraftBatch) -> tuple[Outputs, State]:
    verified = verify(parts.mixers, parts.matmul, weights, state.pools[:-1], batch.step)
    return Outputs(verified.logits.argmax(axis=-1), None), state._replace(pools=(*verified.pools, state.pools[-1]))
