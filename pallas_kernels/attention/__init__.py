"""Paged attention over quantized caches."""

from pallas_kernels.attention.batch import Batch
from pallas_kernels.attention.cache import PagedCache, PageLayout, append
from pallas_kernels.attention.heads import HeadNorm, Heads
from pallas_kernels.attention.select import Attention, AttentionCall, select_attention
from pallas_kernels.attention.tiles import Tiles

__all__ = [
    "Attention",
    "AttentionCall",
    "Batch",
    "HeadNorm",
    "Heads",
    "PageLayout",
    "PagedCache",
    "Tiles",
    "append",
    "select_attention",
]
