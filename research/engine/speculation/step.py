"""The step of an engine with a drafter: a prefill that the drafter watches, or a whole round."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from models.drafters import Proposal
from pallas_kernels.attention import Attention
from pallas_kernels.matmul import Matmul
from research.engine.batch import LATEST_UNLESS_END, NO_SLOT, StepBatch
from research.engine.paged import Mixer, in_tiles
from research.engine.speculation.accept import NO_DRAFT, Rule, judge, leading
from research.engine.speculation.batch import REACHED, DraftBatch
from research.engine.speculation.drafting import Operations, observe, propose
from research.engine.speculation.store import DraftPool
from research.engine.speculation.verify import replay, verify
from research.engine.step import Outputs, State, Weights, plain_step


@dataclass(frozen=True)
class DraftingStep:
    """The state's last pool is the drafter's.

    A round's `Outputs.tokens` has a row for each span: how many drafts it verified, how many tokens it yields, and then
    those tokens.
    """

    mixers: tuple[Mixer, ...]
    matmul: Matmul
    end_tokens: tuple[int, ...]
    taps: tuple[int, ...]
    rule: Rule = field(default=judge)

    @property
    def operations(self) -> Operations:
        return Operations(next(mixer for mixer in self.mixers if isinstance(mixer, Attention)), self.matmul)

    def __call__(self, weights: Weights, state: State, batch: DraftBatch) -> tuple[Outputs, State]:
        return self._prefill(weights, state, batch) if batch.length is None else self._round(weights, state, batch)

    def _prefill(self, weights: Weights, state: State, batch: DraftBatch) -> tuple[Outputs, State]:
        target = State(state.pools[:-1], state.latest)
        outputs, target = plain_step(self.mixers, self.matmul, (), False, weights, target, batch.step, self.taps)
        following, ends = _following(batch, outputs.tokens), weights._replace(layers=())
        pool, progress = observe(
            self.operations, ends, state.pools[-1], state.progress, batch.step, following, outputs.taps
        )
        return Outputs(outputs.tokens, None), State((*target.pools, pool), target.latest, progress)

    def _round(self, weights: Weights, state: State, batch: DraftBatch) -> tuple[Outputs, State]:
        *pools, pool = state.pools
        assert isinstance(pool, DraftPool) and state.progress is not None
        ends, invariant = weights._replace(layers=()), self.mixers[0].route == "reference"
        anchors, stops_at_end = _anchors(self.end_tokens, state.latest, state.progress.position, batch)
        rows, drafts, pool = propose(self.operations, batch.length, ends, pool, state.progress, anchors)
        verified = verify(self.mixers, self.matmul, weights, pools, rows)
        kept, report, following, latest = _accept(
            self.rule, invariant, self.end_tokens, state.latest, verified.logits, rows, drafts.proposal, stops_at_end
        )
        hidden = tuple(verified.outputs[layer] for layer in self.taps)
        pool, progress = observe(self.operations, ends, pool, state.progress, kept, following, hidden)
        return Outputs(report, None), State((*replay(self.mixers, verified, kept), pool), latest, progress)


@jax.jit
def _following(batch: DraftBatch, sampled: Int[Array, " spans"]) -> Int[Array, " spans"]:
    return jnp.where(batch.following < 0, sampled, batch.following)


@jax.jit(static_argnums=0)
def _anchors(
    end_tokens: tuple[int, ...], latest: Int[Array, " slots"], reached: Int[Array, " slots"], batch: DraftBatch
) -> tuple[StepBatch, Bool[Array, " spans"]]:
    """Fills in what the host left open. A span's rows are the most that it may verify: none if its answer is over."""
    step, given = batch.step, batch.step.tokens[:, 0]
    anchor, stops_at_end = jnp.where(given < 0, latest[step.slots], given), given == LATEST_UNLESS_END
    starts = jnp.where(step.spans.starts == REACHED, reached[step.slots], step.spans.starts)
    room = jnp.clip(batch.stops - starts, 0, (batch.length or 0) + 1)
    spans = step.spans._replace(starts=starts, rows=jnp.where(stops_at_end & _ends(end_tokens, anchor), 0, room))
    return step._replace(tokens=anchor[:, None], spans=spans), stops_at_end


@jax.jit(static_argnums=(0, 1, 2), donate_argnums=3)
def _accept(
    rule: Rule,
    invariant: bool,
    end_tokens: tuple[int, ...],
    latest: Int[Array, " slots"],
    logits: Float[Array, "spans width vocab"],
    batch: StepBatch,
    proposal: Proposal | None,
    stops_at_end: Bool[Array, " spans"],
) -> tuple[StepBatch, Int[Array, "spans 2+width"], Int[Array, " spans"], Int[Array, " slots"]]:
    """The batch cut to the rows that stand, the host's report, each span's next anchor, and the same by slot."""
    (count, width), rows = batch.tokens.shape, batch.spans.rows
    row = jnp.arange(width)
    drafts = jnp.where(row + 1 < rows[:, None], jnp.roll(batch.tokens, -1, axis=1), NO_DRAFT)
    sampling = jax.tree.map(lambda x: jnp.repeat(x[:, None], width, axis=1), batch.sampling)
    proposal = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 1), (0, 0)]), proposal)
    arguments = logits, batch.spans.starts[:, None] + row, sampling, drafts, proposal
    if invariant:
        tokens = in_tiles(rule, row < rows[:, None], arguments, tile=1)
    else:
        tokens = rule(*jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arguments)).reshape(count, width)
    # An accepted end token is the round's last, and like any last token it is not consumed.
    kept = jnp.minimum(leading((tokens == drafts) & ~(stops_at_end[:, None] & _ends(end_tokens, tokens))) + 1, rows)
    following = tokens[jnp.arange(count), jnp.maximum(kept - 1, 0)]
    latest = latest.at[jnp.where(kept > 0, batch.slots, NO_SLOT)].set(following, mode="drop")
    report = jnp.column_stack([rows - 1, kept, tokens])
    return batch._replace(spans=batch.spans._replace(rows=kept)), report, following, latest


def _ends(end_tokens: tuple[int, ...], tokens: Int[Array, "*rows"]) -> Bool[Array, "*rows"]:
    return jnp.isin(tokens, jnp.array(end_tokens, jnp.int32))
