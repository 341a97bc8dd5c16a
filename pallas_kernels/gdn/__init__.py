"""Gated DeltaNet: short convolution, gated delta rule and gated output norm, between a layer's projections."""

from pallas_kernels.gdn.operands import GdnBatch, GdnInputs, GdnParams, GdnShape
from pallas_kernels.gdn.recurrence import gdn_sequences
from pallas_kernels.gdn.select import Gdn, GdnCall, select_gdn
from pallas_kernels.gdn.state import GdnState
from pallas_kernels.gdn.tiles import GdnTiles

__all__ = [
    "Gdn",
    "GdnBatch",
    "GdnCall",
    "GdnInputs",
    "GdnParams",
    "GdnShape",
    "GdnState",
    "GdnTiles",
    "gdn_sequences",
    "select_gdn",
]
