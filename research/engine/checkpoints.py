"""Which recurrent states the host keeps. Pages can be cut anywhere, but a state serves only where it was saved."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

INTERVAL = 4096
"""A long prompt also leaves a checkpoint in each step that reaches a multiple of this."""
_BYTES_PER_STEP, _MOST_PER_STEP = 2**29, 16


def copies_per_step(checkpoint_bytes: int) -> int:
    """A prefill step takes no further prompt once it has so many saves and restores: each needs room on the device."""
    return min(max(_BYTES_PER_STEP // checkpoint_bytes, 1), _MOST_PER_STEP)


@dataclass(eq=False)
class Checkpoint:
    """What a sequence holds after `position` tokens beside its full pages: its states, and its unfinished page."""

    position: int
    arrays: Any = None
    """None until the step that reaches the position is dispatched."""


class Copy(NamedTuple):
    """A checkpoint, and the state slot and the page that it is saved from or restored to."""

    checkpoint: Checkpoint
    slot: int
    page: int


class Checkpoints:
    """At most `capacity` of them, each under a digest of all the tokens before its position."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._kept: OrderedDict[bytes, Checkpoint] = OrderedDict()  # The least recently used first.
        self._positions: Counter[int] = Counter()

    def find(self, digest_at: Callable[[int], bytes], limit: int) -> Checkpoint | None:
        """A sequence's last checkpoint at or below `limit`."""
        for position in sorted((position for position in self._positions if position <= limit), reverse=True):
            if (found := self._kept.get(digest := digest_at(position))) and found.arrays is not None:
                self._kept.move_to_end(digest)
                return found
        return None

    def add(self, digest: bytes, position: int) -> Checkpoint | None:
        """A checkpoint to fill, in place of the least recently used if need be. None if this one is kept already."""
        if digest in self._kept:
            self._kept.move_to_end(digest)
            return None
        if len(self._kept) == self.capacity:
            self._positions -= Counter([self._kept.popitem(last=False)[1].position])
        self._kept[digest] = Checkpoint(position)
        self._positions[position] += 1
        return self._kept[digest]
