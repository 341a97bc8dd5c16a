"""The codec for each side of each layer that makes the most of a budget of bytes."""

from collections.abc import Iterable

from pallas_kernels.errors import InputError
from research.measure.sensitivity import Sensitivity


def choose_codecs(sensitivities: Iterable[Sensitivity], budget: int) -> list[Sensitivity]:
    """One for each side of each layer: those with the least summed KL within `budget` bytes per token.

    The optimum is exact for that sum. Of equal sums it takes the smallest.
    """
    sides: dict[tuple[int, str], list[Sensitivity]] = {}
    for one in sensitivities:
        sides.setdefault((one.layer, one.side), []).append(one)
    least = sum(min(one.side_bytes_per_token for one in options) for options in sides.values())
    if budget < least:
        raise InputError(f"no choice fits {budget:,} bytes per token; give {least:,} or more, or a smaller codec")
    front: list[tuple[int, float, list[Sensitivity]]] = [(0, 0.0, [])]  # by rising size and falling KL
    for options in sides.values():
        grown = [
            (size + one.side_bytes_per_token, kl + one.kl, chosen, one) for size, kl, chosen in front for one in options
        ]
        front = []
        for size, kl, chosen, one in sorted(grown, key=lambda entry: entry[:2]):
            if size <= budget and (not front or kl < front[-1][1]):
                front.append((size, kl, [*chosen, one]))
    return front[-1][2]
