"""How the grouped kernel cuts one expert's product into thread blocks."""

import dataclasses

from pallas_kernels.matmul.shape import TILE

ALIGNMENT = 8
"""`wgmma` takes rows of `x` in eights, and a bulk copy of them starts at a multiple of eight."""
_SHARED_BYTES = 112 * 1024  # so that two thread blocks share an SM, and one loads while the other stores


@dataclasses.dataclass(frozen=True)
class Cut:
    """A thread block multiplies `tiles` tiles of 64 weight rows by `rows` rows of `x`, both folded as in `Shape`."""

    rows: int
    inputs: int
    width: int
    """Outputs, after gating."""
    gated: bool
    fold: int
    tiles: int
    """If gated, one of the gate and one of the up projection."""
    block: int
    """Inputs of a folded row per loop step."""
    stages: int

    @classmethod
    def tuned(cls, rows: int, inputs: int, width: int, gated: bool) -> "Cut":
        """Rows fold no more than `wgmma` needs, or else are padded. From 16 on, two tiles share each read of them."""
        folds = [f for f in (1, 2, 4, 8) if rows * f % ALIGNMENT == 0 and rows * f <= 64 and inputs % (64 * f) == 0]
        rows, fold = (rows, folds[0]) if folds else (aligned(rows), 1)
        tiles, depth = 1 + (gated or (rows >= 16 and width % (2 * TILE) == 0)), inputs // fold
        room = _SHARED_BYTES // (2 * (tiles * TILE + rows * fold))
        block, stages = (128, 3) if depth % 128 == 0 and room >= 3 * 128 else (64, min(room // 64, 4))
        return cls(rows, inputs, width, gated, fold, tiles, block, min(stages, depth // block))

    @property
    def columns(self) -> int:
        return self.rows * self.fold

    @property
    def depth(self) -> int:
        """The length of a folded row."""
        return self.inputs // self.fold

    @property
    def ctas(self) -> int:
        """Per group of rows."""
        return self.width * self.fold * (1 + self.gated) // (self.tiles * TILE)


def aligned(rows: int) -> int:
    return -(-rows // ALIGNMENT) * ALIGNMENT
