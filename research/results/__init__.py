"""Results as a tidy CSV file, and the tables, the plots and the report made from it.

What needs pandas or matplotlib is imported when first used, since the process of a sweep's job has no use for them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from research.results.file import BASELINE, ResultsFile, Row
from research.results.provenance import provenance

if TYPE_CHECKING:
    from research.results.draft_plot import plot_draft_lengths
    from research.results.frame import latest, read_results
    from research.results.metric_plot import plot_metric
    from research.results.plot import plot_formats
    from research.results.report import write_report
    from research.results.table import summary

__all__ = [
    "BASELINE",
    "ResultsFile",
    "Row",
    "latest",
    "plot_draft_lengths",
    "plot_formats",
    "plot_metric",
    "provenance",
    "read_results",
    "summary",
    "write_report",
]

_MODULES = {
    "latest": "frame",
    "plot_draft_lengths": "draft_plot",
    "plot_formats": "plot",
    "plot_metric": "metric_plot",
    "read_results": "frame",
    "summary": "table",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
