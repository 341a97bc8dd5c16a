"""The text that quality is measured on, or that a model is trained on."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
from huggingface_hub import errors
from jaxtyping import Int

from models.encoding import decode_text
from models.files import hub_reason
from pallas_kernels.errors import InputError
from research.records import jsonl_texts, parquet_texts

_MOST_BYTES = 256 * 2**20
_RECORDS = {".jsonl": jsonl_texts, ".ndjson": jsonl_texts, ".parquet": parquet_texts, ".pq": parquet_texts}


@dataclass(frozen=True)
class Text:
    name: str
    content: str

    @property
    def sha256(self) -> str:
        """Of the content as UTF-8, so it does not depend on how the file was saved."""
        return hashlib.sha256(self.content.encode()).hexdigest()


def read_text(path: str | Path | None = None, field: str | None = None) -> Text:
    """A file's text with its line ends made `\\n`, or by default Python's own reference manual.

    Args:
        path: A local file, or `hf://datasets/OWNER/NAME/FILE` on the hub. The records of a .jsonl or .parquet file
            are joined by blank lines, and any other file is plain text.
        field: The field of each record that holds its text: by default `text`.
    """
    read_records = _RECORDS.get(Path(path or "").suffix.lower())
    if field is not None and read_records is None:
        raise InputError(f"data.field={field} would have no effect; it needs a .jsonl or .parquet file as data.path")
    if path is None:
        return Text("pydoc_data.topics", "\n".join(topics[name] for name in sorted(topics)))
    name = str(path)
    if read_records is None:
        return Text(name, read_plain(path))
    return Text(name, "\n\n".join(read_records(_read_bytes(name), repr(name), "text" if field is None else field)))


def read_plain(path: str | Path) -> str:
    """A file as plain text, whatever its suffix."""
    return decode_text(_read_bytes(str(path)), repr(str(path)))


def local_file(path: str) -> Path:
    """A file on the hub is downloaded. One too large to tokenize whole is refused."""
    file = _download(path) if path.startswith("hf:/") else Path(path).expanduser()
    with contextlib.suppress(OSError):  # Reading it says why.
        if (size := file.stat().st_size) > _MOST_BYTES:
            raise InputError(f"{path!r} has {size:,} bytes, and the most is {_MOST_BYTES >> 20} MiB; give a part of it")
    return file


def _read_bytes(path: str) -> bytes:
    file = local_file(path)
    try:
        return file.read_bytes()
    except OSError as error:
        choices = "name a plain text, .jsonl or .parquet file"
        raise InputError(f"cannot read the text {path!r}: {error.strerror}; {choices}") from None


def _download(address: str) -> Path:
    if not (match := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)):
        raise InputError(f"{address!r} is not a file of a data set; write hf://datasets/OWNER/NAME/FILE")
    dataset, revision, file = match.groups()
    try:
        return Path(huggingface_hub.hf_hub_download(dataset, file, repo_type="dataset", revision=revision))
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(
            f"cannot download {address!r}: {hub_reason(error, 'data set')}; give data.path a local copy"
        ) from error


def cut_windows(
    ids: Sequence[int], window: int, windows: int | None, spread: bool = False
) -> Int[np.ndarray, "windows window"]:
    """Of the text's consecutive runs of `window` tokens, the first `windows`, or for None all.

    With `spread`, they are the middle ones of as many equal parts of the text.
    """
    whole = len(ids) // window
    count = max(whole, 1) if windows is None else windows
    if whole < count:
        raise InputError(
            f"the text has {len(ids)} tokens, too few for {count} x {window}; "
            "use a longer text, fewer windows or a shorter window"
        )
    chosen = (2 * np.arange(count) + 1) * whole // (2 * count) if spread else np.arange(count)
    return np.asarray(ids[: whole * window], np.int32).reshape(whole, window)[chosen]
