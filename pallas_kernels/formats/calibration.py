"""What a calibrated format asks for. The arrays that come of it are in `smoothing.py`."""

import os
from dataclasses import dataclass

from pallas_kernels.errors import InputError

FEWEST_TOKENS = 64
NOT_FOR_LATENTS = "a latent (MLA) cache cannot be calibrated; choose a format that is not, such as rot4"


@dataclass(frozen=True, kw_only=True)
class Calibration:
    text: str | os.PathLike[str] | None = None
    """The file that statistics are gathered on. None is the docstrings of Python's standard library."""
    file: str | os.PathLike[str] | None = None
    """Holds the statistics, or else receives them. None is a file in the user's data folder."""
    tokens: int | None = None
    """How many tokens of the text to run. None is 4,096, or all of a shorter text."""
    positions: int | None = None
    """The length of the longest sequence that will be served. None is the model's limit."""
    diagonal: bool = False
    """Whether only keys are smoothed, and channel by channel. It takes no matrix product."""

    def __post_init__(self) -> None:
        for name in ("text", "file"):
            if (path := getattr(self, name)) is not None and not (isinstance(path, str | os.PathLike) and path != ""):
                raise InputError(f"calibration.{name} cannot be {path!r}; give a file's path, or leave it unset")
        for name, least in (("tokens", FEWEST_TOKENS), ("positions", 1)):
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < least):
                raise InputError(f"calibration.{name} cannot be {count!r}; give a whole number of at least {least}")
        if not isinstance(self.diagonal, bool):
            raise InputError(f"calibration.diagonal cannot be {self.diagonal!r}; give true or false")
