"""The text that statistics are gathered on."""

import ast
import functools
import os
import sysconfig
from pathlib import Path

import numpy as np
from jaxtyping import Int

from models import Model
from pallas_kernels.errors import InputError
from pallas_kernels.formats.calibration import FEWEST_TOKENS, Calibration
from research.text import Text, cut_windows, read_text

_TOKENS, _WINDOW = 4096, 512
_MODULES = (
    *("heapq", "turtle", "difflib", "doctest", "statistics", "random", "_pydecimal", "argparse"),
    *("configparser", "smtplib", "timeit", "ftplib", "inspect", "gettext", "calendar", "colorsys", "sched", "wave"),
)


def calibration_text(calibration: Calibration) -> Text:
    """By default the opening docstrings of some standard modules, which no experiment scores. Nothing is imported."""
    if calibration.text is not None:
        return read_text(os.fspath(calibration.text))
    return _docstrings()


@functools.cache
def _docstrings() -> Text:
    files = (Path(sysconfig.get_path("stdlib")) / f"{name}.py" for name in _MODULES)
    docstrings = (ast.get_docstring(ast.parse(file.read_bytes())) for file in files if file.is_file())
    return Text("the standard library's docstrings", "\n\n".join(filter(None, docstrings)))


def calibration_windows(model: Model, text: Text, tokens: int | None) -> Int[np.ndarray, "windows tokens"]:
    """Of one length, and spread over the text."""
    if model.tokenizer is None:
        raise InputError(f"{model.name} has no tokenizer.json, which a calibrated cache needs for its text")
    ids = model.tokenizer.encode(text.content)
    if len(ids) < (least := tokens or FEWEST_TOKENS):
        raise InputError(f"calibration needs {least} tokens, and {text.name} has {len(ids)}; give a longer text")
    tokens = tokens or min(_TOKENS, len(ids))
    count = -(-tokens // min(_WINDOW, model.config.max_positions))
    return cut_windows(ids, tokens // count, count, spread=True)
