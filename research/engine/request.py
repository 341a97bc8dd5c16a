"""A prompt on its way to an answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import numpy as np

from models import Model
from pallas_kernels.errors import InputError
from research.engine.sampling import Sampling

type Prompt = str | Sequence[int] | np.ndarray | jax.Array
type Finish = Literal["end", "length", "cancelled"]


class RoundCount(NamedTuple):
    """One round of speculation, which gave `accepted + 1` tokens."""

    length: int
    """The drafts that were asked for."""
    drafted: int
    """Those that were verified: fewer if the drafter had fewer, or the answer had less room."""
    accepted: int


@dataclass(eq=False)
class Request:
    """What `Engine.submit` returns. Read it freely; only the engine changes it."""

    prompt_ids: list[int] = field(repr=False)
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    ids: list[int] = field(default_factory=list)
    """The new tokens that the host has read so far."""
    cached_tokens: int = 0
    preemptions: int = 0
    cancelled: bool = False
    rounds: list[RoundCount] = field(default_factory=list, repr=False)

    @property
    def finish(self) -> Finish | None:
        if self.ids and self.ids[-1] in self.end_tokens:
            return "end"
        if len(self.ids) == self.max_new_tokens:
            return "length"
        return "cancelled" if self.cancelled else None

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.ids)

    @property
    def tokens_needed(self) -> int:
        """The answer's last token is never fed back, so it needs no place in the cache."""
        return len(self.prompt_ids) + self.max_new_tokens - 1

    def tokens(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt followed by the answer."""
        prompt = len(self.prompt_ids)
        return self.prompt_ids[start:stop] + self.ids[max(start - prompt, 0) : max(stop - prompt, 0)]


@dataclass(frozen=True)
class Answer:
    """Two answers are equal if they say the same, however they were computed."""

    text: str
    """Without special tokens. Empty if the model has no tokenizer."""
    ids: list[int]
    """The new tokens, with the end token if one came."""
    prompt_ids: list[int]
    finish: Finish | None
    """None while the request is unfinished."""
    cached_tokens: int = field(default=0, compare=False)
    """Prompt tokens that came from the prompt cache."""
    preemptions: int = field(default=0, compare=False)
    """How often it gave up its pages to an older request, and was recomputed."""
    rounds: list[RoundCount] = field(default_factory=list, compare=False, repr=False)
    """With a drafter, the rounds that gave all tokens but the first."""


def checked_ids(label: str, prompt: object, model: Model) -> list[int]:
    """A copy of the prompt as plain token ids of this model."""
    ids = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
    if not isinstance(ids, list | tuple | range) or not all(isinstance(token, int | np.integer) for token in ids):
        raise InputError(f"{label} must be text or a list of token ids")
    if not ids:
        raise InputError(f"{label} is empty; give at least one token")
    require_vocabulary(label, ids, model.config.vocab)
    return list(map(int, ids))


def require_vocabulary(label: str, ids: Iterable[int], vocab: int) -> None:
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise InputError(f"{label} has id {outside[0]}, outside the vocabulary (0 to {vocab - 1})")


def require_room(label: str, request: Request, model: Model, max_tokens: int) -> None:
    """Refuses a request that could not finish even alone."""
    needed, positions = request.tokens_needed, model.config.max_positions
    need = f"{label} ({len(request.prompt_ids)} tokens, {request.max_new_tokens} new) needs {needed} positions"
    if needed > positions:
        raise InputError(f"{need}, but {model.name} has {positions}; shorten it or max_new_tokens")
    if needed > max_tokens:
        raise InputError(f"{need}, but the pool holds {max_tokens}; raise max_tokens or shorten the request")
