"""Batched generation over a paged, quantized cache."""

from research.engine.engine import Answer, Engine

__all__ = ["Answer", "Engine"]
