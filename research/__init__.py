"""What a notebook imports: the engine here, and measurements in `research.measure`."""

from research.engine import Answer, Engine, Request, plan_memory

__all__ = ["Answer", "Engine", "Request", "plan_memory"]
