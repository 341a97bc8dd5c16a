"""What the writers of saved files and folders share."""

import itertools
import os
from pathlib import Path
from typing import Any


def checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Here, because it takes most of a second that no other command should pay.

    return ocp.Checkpointer(ocp.StandardCheckpointHandler())


def flush(path: Path) -> None:
    """To the disk, so that a loss of power cannot leave a manifest without its files."""
    if os.name == "posix":  # Windows flushes neither a folder nor a file that is open for reading.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the earlier file or this one, and never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Renames it to the first free NAME.oldN.SUFFIX, and returns that."""
    names = (path.with_name(f"{path.stem}.old{n}{path.suffix}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def data_folder() -> Path:
    """Where what is measured once for a card or a model is kept."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "decodelab"
