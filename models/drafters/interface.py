"""What a drafter is given, and what it gives back. The engine owns its pages and everything that is rolled back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flax import nnx
from jaxtyping import Array, Float, Float32, Int, Key

from models.config import AttentionConfig, MlaConfig, ModelConfig
from models.context import Context
from models.decoder import Vocabulary
from pallas_kernels.attention import HeadNorm, Heads

MAX_DRAFTS = 15

type Pages = tuple[Any, ...]
"""The state of each of a drafter's attention layers, for its contexts to read and write."""


class DraftContext(Context, Protocol):
    def append(self, config: AttentionConfig | MlaConfig, heads: Heads, norm: HeadNorm | None, state: Any) -> Any:
        """The state that `attend` would leave. The queries in `heads` are ignored."""
        ...


class Contexts(Protocol):
    def __call__(self, offset: Int[Array, ""] | int, width: int, causal: bool = True) -> DraftContext:
        """For `width` rows of each span, from `offset` positions after the anchor's. They end with the round's rows.

        If not `causal`, a row sees all of these rows, the later ones too.
        """
        ...


@dataclass(frozen=True)
class Seen:
    """Rows that the target has consumed for good: a prompt's, or a round's anchor and accepted drafts."""

    following: Int[Array, "spans width"]
    """The token after each row."""
    hidden: tuple[Float[Array, "spans width hidden"], ...]
    """The output of each target layer in `Drafter.taps`."""
    vocabulary: Vocabulary
    """The target's embedding, final norm and head."""
    context: DraftContext


@dataclass(frozen=True)
class Round:
    """The target has chosen each sequence's `anchor`, and not yet consumed it."""

    length: int
    """How many tokens to draft."""
    anchor: Int[Array, " spans"]
    position: Int[Array, " spans"]
    """The anchor's."""
    note: Float[Array, "spans hidden"]
    """What `Drafter.observe` gave for the row before the anchor."""
    temperature: Float32[Array, " spans"] | None
    """0 for a greedy request, and None if all are."""
    keys: Key[Array, " spans"] | None
    """Noise of this request and round alone. None if all requests are greedy."""
    vocabulary: Vocabulary
    history: Callable[[], Int[Array, "spans capacity"]]
    """Gathers each sequence's tokens by position, the anchor included. Later positions hold -1."""
    context: Contexts


class Proposal(NamedTuple):
    """The distribution that each draft was really drawn from, given the drafts before it."""

    candidates: Int[Array, "spans length candidates"]
    """Distinct tokens."""
    probabilities: Float32[Array, "spans length candidates"]


class Drafts(NamedTuple):
    tokens: Int[Array, "spans length"]
    counts: Int[Array, " spans"] | None = None
    """How many of each sequence's are meant. None is all."""
    proposal: Proposal | None = None
    """None for drafts that were copied or chosen by argmax."""


class Drafter(nnx.Module):
    """Subclass it and write `draft`. Both methods are traced inside the engine's step; weights are `nnx.Param`s."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def weights_origin(self) -> str | None:
        """`checkpoint`, `trained` or `random`, and None if it has no weights."""
        return None

    @property
    def draft_len(self) -> int:
        """The tokens that a round drafts, unless the user says otherwise."""
        return 3

    @property
    def taps(self) -> tuple[int, ...]:
        """The target layers, counted from 0, whose outputs `observe` reads."""
        return ()

    @property
    def attention(self) -> tuple[AttentionConfig | MlaConfig, ...]:
        """Its own attention layers. Each gets pages beside the target's, in the same format."""
        return ()

    @property
    def reads_following(self) -> bool:
        """Whether what `observe` stores for a row depends on the next token. The prompt cache must know."""
        return False

    def check(self, target: ModelConfig) -> None:
        """Raises `InputError` if it cannot draft for this model."""

    def observe(self, seen: Seen, pages: Pages) -> tuple[Float[Array, "spans width hidden"] | None, Pages]:
        """Takes rows into its pages. It may also give a note for each row, of which `draft` gets the last."""
        return None, pages

    def draft(self, round: Round, pages: Pages) -> tuple[Drafts, Pages]:
        """It may use its pages from the anchor's position on as scratch."""
        raise NotImplementedError
