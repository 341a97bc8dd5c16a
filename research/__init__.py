"""What a notebook imports: the engine, the checks of codecs and kernels, and results. More is in `research.measure`."""

from typing import TYPE_CHECKING, Any

from pallas_kernels.attention.codec_check import check_codec
from pallas_kernels.errors import InputError
from pallas_kernels.kernel_check import check_kernel
from research import results
from research.engine import Answer, DoesNotFit, Engine, Request, plan_memory

if TYPE_CHECKING:
    from research.results import latest, plot_draft_lengths, plot_formats, plot_metric, read_results, write_report

__all__ = [
    "Answer",
    "DoesNotFit",
    "Engine",
    "InputError",
    "Request",
    "check_codec",
    "check_kernel",
    "latest",
    "plan_memory",
    "plot_draft_lengths",
    "plot_formats",
    "plot_metric",
    "read_results",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(results, name)
