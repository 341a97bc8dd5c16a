"""Results as a tidy CSV file, and the table and the plots made from it."""

from research.results.draft_plot import plot_draft_lengths
from research.results.file import Row, append_results, read_results
from research.results.plot import plot_formats
from research.results.provenance import provenance
from research.results.table import BASELINE, summary

__all__ = [
    "BASELINE",
    "Row",
    "append_results",
    "plot_draft_lengths",
    "plot_formats",
    "provenance",
    "read_results",
    "summary",
]
