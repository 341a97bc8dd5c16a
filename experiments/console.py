"""Progress and errors go to standard error, so that standard output holds only results."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

# Jupyter sets FORCE_COLOR, which would fill a notebook with the frames of progress bars.
_PLAIN: dict[str, Any] = {} if os.isatty(2) else {"force_terminal": False}
log = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False, **_PLAIN)


def cause_of(error: Exception) -> str:
    """One short line, for an error that is not the user's input."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it. Bars nest, and show only on a terminal."""
    columns = TextColumn("{task.description:32}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=log, transient=True, redirect_stdout=False, disable=not log.is_terminal) as bar:
        yield functools.partial(bar.advance, bar.add_task(label, total=total))
