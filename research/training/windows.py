"""A text's tokens as held-out windows and as training batches."""

import functools

import numpy as np
from jaxtyping import Int

from pallas_kernels.errors import InputError


class Windows:
    """The first `held_out` windows are never trained on. They are those that `experiment=perplexity` scores."""

    def __init__(self, ids: Int[np.ndarray, " tokens"], window: int, held_out: int, batch: int, seed: int) -> None:
        if (count := len(ids) // window) < held_out + batch:
            raise InputError(
                f"the text has {len(ids)} tokens, too few for {held_out} held-out windows and a batch of {batch}, "
                f"each of {window}; use a longer text, or a smaller data.windows, batch or data.window"
            )
        self.held_out, self._training = np.split(ids[: count * window].reshape(count, window), [held_out])
        self._batch, self._seed = batch, seed

    def batch(self, step: int) -> Int[np.ndarray, "batch window"]:
        """Each pass over the text takes every training window once, in an order of its own."""
        count = len(self._training)
        places = (divmod(index, count) for index in range(step * self._batch, (step + 1) * self._batch))
        return self._training[[_order(self._seed, epoch, count)[place] for epoch, place in places]]

    def held_out_batches(self) -> Int[np.ndarray, "batches batch window"]:
        """Repeats fill the last one, so only the first `len(held_out)` scores count."""
        count, window = self.held_out.shape
        return np.resize(self.held_out, (-(-count // self._batch), self._batch, window))


def random_state(seed: int, *purpose: int) -> np.random.RandomState:
    """NumPy keeps the stream of `RandomState`, unlike that of `Generator`, the same in all its versions."""
    return np.random.RandomState([*divmod(seed, 2**32), *purpose])


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> Int[np.ndarray, " count"]:
    return random_state(seed, epoch).permutation(count)
