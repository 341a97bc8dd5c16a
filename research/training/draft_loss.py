"""The loss of distillation: many rounds of drafting in each sequence, scored against the frozen target."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from models import Decoder
from models.decoder import Vocabulary
from models.drafters import Round, Seen
from models.drafters.dflash import DFlash
from models.drafters.mtp import Mtp
from pallas_kernels.matmul import XLA
from research.training.contexts import Branches, Whole

type Hidden = Float[Array, "sequences tokens hidden"]


class Rounds(NamedTuple):
    """Where in a batch of sequences drafting is tried."""

    ids: Int[Array, "sequences tokens"]
    anchors: Int[Array, "sequences anchors"]
    """Their positions, from 1 to the last but one."""
    lengths: Int[Array, "sequences anchors"]
    """How many tokens each drafts."""

    def after_anchors(self, values: Array, offsets: Int[Array, " offsets"]) -> Array:
        """From [sequences, tokens, ...] to [spans, offsets, ...], a span for each anchor. The last token repeats."""
        places = jnp.minimum(self.anchors[..., None] + offsets, values.shape[1] - 1)
        return lax.collapse(jax.vmap(jnp.take, (0, 0, None))(values, places, 0), 0, 2)


class Scores(NamedTuple):
    """A drafter's, for each draft, given that the drafts before it were the sequence's own tokens."""

    logits: Float32[Array, "spans length vocab"]
    candidates: Int[Array, "spans length candidates"] | None = None
    selector: Float32[Array, "spans length candidates"] | None = None

    @property
    def drafts(self) -> Int[Array, "spans length"]:
        if self.candidates is None or self.selector is None:
            return self.logits.argmax(-1)
        return jnp.take_along_axis(self.candidates, self.selector.argmax(-1, keepdims=True), axis=-1)[..., 0]


def draft_losses(
    target: Decoder, drafter: Mtp | DFlash, rounds: Rounds, length: int, temperature: float
) -> tuple[Float[Array, " sequences"], Float[Array, " sequences"]]:
    """Each sequence's loss, and the share of its rounds whose first draft is the target's likeliest token.

    A label is the distribution that the sequence's token was drawn from at `temperature`, and at 0 the token itself.
    """
    x, outputs = target.vocabulary.embed(rounds.ids), []
    for layer in target.layers:
        outputs.append(x := layer(x, None, Whole.over(x))[0])
    scores = draft_scores(drafter, target.vocabulary, [outputs[tap] for tap in drafter.taps], rounds, length)
    steps, logits = jnp.arange(length), target.vocabulary.logits(x)
    if temperature:
        labels = rounds.after_anchors(jax.nn.softmax((logits - logits.max(-1, keepdims=True)) / temperature), steps)
    else:
        labels = jax.nn.one_hot(rounds.after_anchors(rounds.ids, steps + 1), logits.shape[-1])
    losses = -(labels * jax.nn.log_softmax(scores.logits)).sum(-1)
    if scores.candidates is not None and scores.selector is not None:
        losses -= (jnp.take_along_axis(labels, scores.candidates, -1) * jax.nn.log_softmax(scores.selector)).sum(-1)
    # A late draft counts only if all before it pass. The decay's scale is 4 for 7 drafts and 7 for 15, as SpecForge's.
    weights = _scored(rounds, length) * jnp.exp(-steps / (1 + 3 * (length + 1) / 8))
    agreed = scores.drafts[:, :1] == rounds.after_anchors(logits.argmax(-1), steps[:1])
    loss = (weights * losses.reshape(weights.shape)).sum((1, 2)) / weights.sum((1, 2))
    return loss, agreed.reshape(rounds.anchors.shape).mean(1)


def draft_scores(
    drafter: Mtp | DFlash, vocabulary: Vocabulary, tapped: list[Hidden], rounds: Rounds, length: int
) -> Scores:
    """Through the drafter's own `observe` and the methods behind its `draft`, in float32."""
    vocabulary, hidden = jax.tree.map(lambda x: x.astype(jnp.float32), (vocabulary, tuple(tapped)))
    seen = Seen(jnp.roll(rounds.ids, -1, axis=1), hidden, vocabulary, Whole.over(hidden[0]))
    notes, pages = drafter.observe(seen, (None,) * len(drafter.attention))
    tokens = rounds.after_anchors(rounds.ids, jnp.arange(length))
    context = partial(Branches, rounds.anchors, rounds.lengths + 1)
    note = rounds.after_anchors(hidden[0] if notes is None else notes, jnp.array([-1]))
    if isinstance(drafter, Mtp):
        steps = [note]
        for offset in range(length - 1):
            step, pages = drafter.advance(tokens[:, offset + 1, None], steps[-1], vocabulary, context(offset, 1), pages)
            steps.append(step)
        return Scores(drafter.logits(jnp.concatenate(steps, axis=1), vocabulary, XLA))

    def history() -> Int[Array, "spans tokens"]:
        known = jnp.arange(rounds.ids.shape[1]) <= rounds.anchors[..., None]
        return lax.collapse(jnp.where(known, rounds.ids[:, None], -1), 0, 2)

    round = Round(length, tokens[:, 0], rounds.anchors.ravel(), note[:, 0], None, None, vocabulary, history, context)
    normed, logits, _ = drafter.block(round, pages)
    normed, logits = normed[:, 1:], logits[:, 1:]
    if drafter.selector is None:
        return Scores(logits)
    top, candidates = lax.top_k(logits, drafter.selector.candidates)
    affinities = drafter.selector.affinities(normed, tokens[..., None], candidates, XLA)
    return Scores(logits, candidates, top + affinities[:, :, 0])


def _scored(rounds: Rounds, length: int) -> Bool[Array, "sequences anchors length"]:
    return jnp.arange(length) < jnp.minimum(rounds.lengths, rounds.ids.shape[1] - 1 - rounds.anchors)[..., None]
