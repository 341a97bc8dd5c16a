"""The tunable sizes of the GPU kernel."""

import dataclasses

from pallas_kernels.errors import InputError


@dataclasses.dataclass(frozen=True)
class Tiles:
    """None leaves a size at its tuned value for the format and shape."""

    block: int | None = None
    """Tokens per loop step."""
    stages: int | None = None
    """Blocks in flight between global and shared memory."""
    ctas_per_sm: int | None = None
    """Thread blocks that share an SM. The work is cut into this many pieces per SM."""
    split: bool = True
    """False gives each span and KV head one thread block, however long the context."""

    def __post_init__(self) -> None:
        if self.block not in (None, 64, 128, 256):
            raise InputError(f"a block of {self.block!r} tokens is not possible; choose from 64, 128, 256")
        for name, value in (("stages", self.stages), ("ctas_per_sm", self.ctas_per_sm)):
            if value is not None and value not in range(1, 9):
                raise InputError(f"{name} cannot be {value!r}; choose from 1 to 8")
