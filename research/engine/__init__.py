"""Continuous batching over a paged, quantized cache."""

from research.engine.engine import Engine
from research.engine.memory import DoesNotFit, MemoryPlan, plan_memory
from research.engine.request import Answer, Request

__all__ = ["Answer", "DoesNotFit", "Engine", "MemoryPlan", "Request", "plan_memory"]
