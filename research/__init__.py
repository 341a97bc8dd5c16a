"""What a notebook imports: the engine here, and measurements in `research.measure`."""

from research.engine import Answer, Engine

__all__ = ["Answer", "Engine"]
