"""The text that quality is measured on, or that a model is trained on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from jaxtyping import Int

from models.encoding import decode_text
from pallas_kernels.errors import InputError


@dataclass(frozen=True)
class Text:
    name: str
    content: str

    @property
    def sha256(self) -> str:
        """Of the content as UTF-8, so it does not depend on how the file was saved."""
        return hashlib.sha256(self.content.encode()).hexdigest()


def read_text(path: str | Path | None = None) -> Text:
    """A plain text file with its line ends made `\\n`, or by default Python's own reference manual."""
    if path is None:
        return Text("pydoc_data.topics", "\n".join(topics[name] for name in sorted(topics)))
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the text {str(path)!r}: {error.strerror}; name a plain text file") from None
    return Text(str(path), decode_text(data, repr(str(path))))


def cut_windows(ids: Sequence[int], window: int, windows: int) -> Int[np.ndarray, "windows window"]:
    """The first `windows` runs of `window` tokens."""
    if len(ids) < window * windows:
        raise InputError(
            f"the text has {len(ids)} tokens, too few for {windows} x {window}; "
            "use a longer text, fewer windows or a shorter window"
        )
    return np.asarray(ids[: window * windows], np.int32).reshape(windows, window)
