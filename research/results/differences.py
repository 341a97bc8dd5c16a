"""What tells the rows of one experiment apart."""

import re

import pandas as pd

from research.results.table import varying_settings

_OVERRIDE = re.compile(r"([\w.]+)=('(?:\\.|[^'\\])*'|\[[^\]]*\]|\S*)")
_FOLLOWING = ("max_tokens", "prompt", "folder")  # They mostly follow from other settings.
_SHOWN = ("model", "weights", "device", "spec", "draft_len", "lengths", "context", "batch")


def differences(frame: pd.DataFrame) -> pd.DataFrame:
    """The format and the settings that vary. Where rows agree in those, also the overrides or the runs that differ."""
    names = ["cache", *(name for name in varying_settings(frame) if name not in _FOLLOWING)]
    if "lengths" in names and _are_uniform(frame):
        names = [*(name for name in names if name != "lengths"), "context", "batch"]
    found = frame.reindex(columns=[name for name in names if len(frame[name].drop_duplicates()) > 1])
    overrides = frame.reindex(columns=["overrides"])["overrides"]
    given = pd.DataFrame([dict(_OVERRIDE.findall(str(line))) for line in overrides], frame.index)
    given = given.drop(columns=["out", "sweep.isolate", "sweep.timeout"], errors="ignore")
    for source in (given, frame.reindex(columns=[*_FOLLOWING, "code_hash", "inputs_hash", "started"])):
        for name in source.columns.difference(found.columns, sort=False):
            if count_distinct(wider := found.assign(**{name: source[name]})) > count_distinct(found):
                found = wider
    return found


def essential(settings: pd.DataFrame) -> pd.DataFrame:
    """Without those that follow from the ones before them, as a model's heads do, unless a reader must see them."""
    kept: list[str] = []
    for name in settings.columns:
        if name in _SHOWN or count_distinct(settings.loc[:, [*kept, name]]) > count_distinct(settings.loc[:, kept]):
            kept.append(name)
    return settings.loc[:, kept]


def _are_uniform(frame: pd.DataFrame) -> bool:
    """Whether `lengths` only repeats the batch and the context."""
    sizes = frame.reindex(columns=["lengths", "batch", "context"]).to_numpy()
    return all(lengths == f"{batch:.0f}x{context:.0f}" for lengths, batch, context in sizes)


def count_distinct(settings: pd.DataFrame) -> int:
    return len(settings.drop_duplicates()) if len(settings.columns) else 1
