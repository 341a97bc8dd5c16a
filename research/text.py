"""The text that quality is measured on."""

import codecs
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from jaxtyping import Int

from pallas_kernels.errors import InputError

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    return Text(str(path), _decode(data, str(path)).replace("\r\n", "\n").replace("\r", "\n"))


def cut_windows(ids: Sequence[int], window: int, windows: int) -> Int[np.ndarray, "windows window"]:
    """The first `windows` runs of `window` tokens."""
    if len(ids) < window * windows:
        raise InputError(
            f"the text has {len(ids)} tokens, too few for {windows} x {window}; "
            "use a longer text, fewer windows or a shorter window"
        )
    return np.asarray(ids[: window * windows], np.int32).reshape(windows, window)


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _ENCODINGS.items() if data.startswith(mark)), "utf-8-sig")
    advice = "save it as UTF-8, or as UTF-16 with a byte order mark"
    try:
        content = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{name!r} is not {error.encoding.upper()} text (line {line}); {advice}") from None
    if "\0" in content:  # a binary file, or UTF-16 without its mark
        raise InputError(f"{name!r} is not UTF-8 text (it holds NUL bytes); {advice}")
    return content
