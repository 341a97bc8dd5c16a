"""The unquantized runs that the jobs of one comparison share. They lie on the host."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from research import Engine

_KEPT = 4
_KEPT_BYTES = 8 * 2**30  # in files, besides the newest
_runs: dict[Hashable, Any] = {}
_folder: Path | None = None
_scope = ""


def enter_scope(name: str) -> None:
    """Only jobs of one scope share runs. It names their files and code, so that new weights meet no old run."""
    global _scope
    _scope = name


def scope() -> str:
    return _scope


def share_through(folder: Path) -> None:
    """From now on, runs are also kept in this folder for other processes. It must be closed to other users."""
    global _folder
    _folder = folder


def shared_baseline[T](engine: Engine, inputs: Hashable, run: Callable[[], T]) -> T:
    """What `run` gives, unless it has run on these inputs for an engine that differs at most in its cache format."""
    model = engine.model_name, engine.weights_name, engine.dtype, engine.settings.seed
    key = _scope, model, engine.route, engine.page_size, inputs
    if key not in _runs:
        if len(_runs) == _KEPT:
            del _runs[next(iter(_runs))]
        _runs[key] = (
            run() if _folder is None else _stored(_folder / hashlib.sha256(ascii(key).encode()).hexdigest(), run)
        )
    return _runs[key]


def _stored[T](path: Path, run: Callable[[], T]) -> T:
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        return pickle.load(file)  # It fails for a file that a crash or a full disk has cut short.
    value = run()
    with contextlib.suppress(OSError):  # The next job then runs it again.
        path.parent.mkdir(parents=True, exist_ok=True)
        older = sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime_ns)
        while sum(file.stat().st_size for file in older) > _KEPT_BYTES:
            older.pop(0).unlink()
        with path.open("wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    return value


def describe_baseline(baseline: Engine) -> dict[str, object]:
    """It has the engine's own weights, so a difference from it is the cache's cost alone."""
    return {"baseline": f"weights={baseline.weights_name} cache={baseline.cache_name}"}
