"""`step(weights, state, batch) -> (outputs, state)`: decode, prefill and scoring are all this one call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from models import Decoder
from pallas_kernels.attention import Batch
from pallas_kernels.errors import InputError
from pallas_kernels.gdn import Gdn, GdnBatch
from pallas_kernels.matmul import XLA, Matmul
from research.engine.batch import LATEST_UNLESS_END, NO_SLOT, SLOTS, StateRows, StepBatch
from research.engine.burst import run_burst
from research.engine.paged import Mixer, context_for, in_tiles
from research.engine.program import Program
from research.engine.sampling import sample
from research.engine.speculation.store import Progress
from research.engine.states import Layout, Pool, empty_pool, has_slots, pin


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat:
    """A module as plain leaves. Walking NNX modules at every dispatch would take longer than a GPU's step."""

    leaves: list[Array]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, module: nnx.Module) -> Self:
        return cls(*jax.tree.flatten(module))

    def module(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)


class Weights(NamedTuple):
    vocabulary: Flat
    layers: tuple[Flat, ...]
    drafter: Any = None
    """A `Flat`, for a step that drafts."""

    @classmethod
    def of(cls, decoder: Decoder) -> Self:
        """Shares the decoder's arrays."""
        return cls(Flat.of(decoder.vocabulary), tuple(Flat.of(layer) for layer in decoder.layers))


class State(NamedTuple):
    """Donated to each step: use only the state that the step returns."""

    pools: tuple[Pool, ...]
    latest: Int[Array, " slots"]
    progress: Progress | None = None
    """For a step that drafts."""

    @classmethod
    def of(cls, pools: Iterable[Pool], progress: Progress | None = None) -> Self:
        state = cls(tuple(pools), jnp.zeros(SLOTS, jnp.int32), progress)
        return pin(state) if any(map(has_slots, state.pools)) else state

    @classmethod
    def empty(cls, layouts: Iterable[Layout], pages: int, slots: int = 1) -> Self:
        return cls.of(empty_pool(layout, pages, slots) for layout in layouts)


class Outputs(NamedTuple):
    tokens: Int[Array, " spans"]
    """The token that follows each span that has a slot. A burst gives a row of them for each span."""
    hidden: Float[Array, "spans width hidden"] | None
    """The last layer's output. A GPU's decode step has none: XLA would use each new buffer as scratch for its graph."""
    experts: tuple[Int[Array, ""], ...] = ()
    """From a step that counts them, the routed experts that each MoE layer touched."""
    taps: tuple[Float[Array, "spans width hidden"], ...] = ()
    """The outputs of the layers that a drafter reads."""


type Step = Callable[[Weights, State, StepBatch], tuple[Outputs, State]]


def make_step(
    mixers: Sequence[Mixer],
    end_tokens: Iterable[int] = (),
    matmul: Matmul = XLA,
    steps_per_dispatch: int = 1,
    count_experts: bool = False,
) -> Step:
    """A step for a model whose layers use these operations.

    On a GPU it is one program with its layers unrolled. On a CPU a launch costs nothing beside a layer's work, while
    compiling thirty copies of a layer takes long, so there each part is a program that all like layers share. So
    it is for a step that counts experts, which is never timed.
    """
    step = functools.partial(plain_step, tuple(mixers), matmul, tuple(sorted(end_tokens)), count_experts)
    if steps_per_dispatch > 1:
        whole = not count_experts and jax.default_backend() != "cpu"
        step = functools.partial(run_burst, step, steps_per_dispatch, whole)
    return step if count_experts else for_device(step)


def for_device[B](step: Callable[[Weights, State, B], tuple[Outputs, State]]) -> Callable[..., tuple[Outputs, State]]:
    return step if jax.default_backend() == "cpu" else Program(step)


def plain_step(
    mixers: tuple[Mixer, ...],
    matmul: Matmul,
    end_tokens: tuple[int, ...],
    count_experts: bool,
    weights: Weights,
    state: State,
    batch: StepBatch,
    taps: Sequence[int] = (),
) -> tuple[Outputs, State]:
    if batch.states is None and any(map(has_slots, state.pools)):
        raise InputError("GDN states and 16-bit tokens need the slot of each span; give every Span a `state`")
    x, rows = _embed(end_tokens, weights.vocabulary, state.latest, batch.tokens, batch.slots, batch.spans.rows)
    states, batch = batch.states, batch._replace(spans=batch.spans._replace(rows=rows), states=None)
    recurrent = states and GdnBatch(states.slots, batch.spans.starts, rows, states.prefill)
    pools, experts, tapped = [], [], {}
    for i, (mixer, layer, pool) in enumerate(zip(mixers, weights.layers, state.pools, strict=True)):
        spans = recurrent if isinstance(mixer, Gdn) else attending(pool, batch.spans, states)
        x, pool, touched = run_layer(mixer, matmul, layer, pool, x, spans)
        pools.append(pool)
        if i in taps:
            tapped[i] = x
        if count_experts and touched is not None:
            experts.append(touched)
    invariant = mixers[0].route == "reference"
    tokens, latest = _choose(invariant, matmul, weights.vocabulary, state.latest, x, batch)
    hidden = x if invariant or x.shape[1] > 1 else None
    return Outputs(tokens, hidden, tuple(experts), tuple(tapped[i] for i in taps)), State(tuple(pools), latest)


def attending(pool: Pool, spans: Batch, states: StateRows | None) -> Batch:
    """The spans, with their slots if this layer keeps tokens in 16 bits."""
    return spans._replace(slots=states.slots) if states and has_slots(pool) else spans


@jax.jit(static_argnums=0)
def _embed(
    end_tokens: tuple[int, ...],
    vocabulary: Flat,
    latest: Int[Array, " slots"],
    tokens: Int[Array, "spans width"],
    slots: Int[Array, " spans"],
    rows: Int[Array, " spans"],
) -> tuple[Float[Array, "spans width hidden"], Int[Array, " spans"]]:
    """Also each span's rows: none after an end token, so that the span neither reads nor writes a page."""
    previous = latest[slots]
    if end_tokens:
        rows = jnp.where((tokens[:, 0] == LATEST_UNLESS_END) & jnp.isin(previous, jnp.array(end_tokens)), 0, rows)
    return vocabulary.module().embed(jnp.where(tokens < 0, previous[:, None], tokens)), rows


@jax.jit(static_argnums=(0, 1), donate_argnums=3)
def run_layer(
    mixer: Mixer,
    matmul: Matmul,
    layer: Flat,
    pool: Pool,
    x: Float[Array, "spans width hidden"],
    spans: Batch | GdnBatch,
) -> tuple[Float[Array, "spans width hidden"], Pool, Int[Array, ""] | None]:
    """Also the experts touched, if it has any. A compiled step that drops the count does not compute it."""
    x, pool, touched = layer.module().run(x, pool, context_for(spans, x.shape[1], mixer, matmul))
    return x, pool, None if isinstance(touched, int) else touched


@jax.jit(static_argnums=(0, 1), donate_argnums=3)
def _choose(
    invariant: bool,
    matmul: Matmul,
    vocabulary: Flat,
    latest: Int[Array, " slots"],
    x: Float[Array, "spans width hidden"],
    batch: StepBatch,
) -> tuple[Int[Array, " spans"], Int[Array, " slots"]]:
    last = jnp.maximum(batch.spans.rows - 1, 0)
    x, positions = x[jnp.arange(len(x)), last], batch.spans.starts + last
    to_logits = functools.partial(vocabulary.module().logits, matmul=matmul)
    slots = jnp.where(batch.spans.rows > 0, batch.slots, NO_SLOT)
    if invariant:
        live = slots != NO_SLOT
        tokens = in_tiles(sample, live, (in_tiles(to_logits, live, (x,)), positions, batch.sampling), tile=1)
    else:
        tokens = sample(to_logits(x), positions, batch.sampling)
    return tokens, latest.at[slots].set(tokens, mode="drop")
