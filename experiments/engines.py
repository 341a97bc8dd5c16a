"""The engine that a config describes, and what a row says of it."""

from collections.abc import Sequence

from experiments.config import Config
from models import load_config
from pallas_kernels.errors import InputError
from research import Engine, plan_memory
from research.engine import MemoryPlan
from research.engine.settings import Settings


def memory_plan(config: Config, memory: str | None) -> MemoryPlan:
    return plan_memory(
        config.model.name,
        cache=config.cache.format,
        page_size=config.cache.page_size,
        dtype=config.model.dtype,
        memory=memory,
        chunk=config.chunk,
    )


def load_engine(config: Config, *workloads: Sequence[int]) -> Engine:
    """Unless `max_tokens` sets it, the pool holds the sequences of any one workload. What cannot fit loads nothing."""
    max_tokens = config.max_tokens
    if workloads and max_tokens is None:
        plans = [memory_plan(config, memory) for memory in dict.fromkeys([config.memory, None])]
        pages = max(plan.require(lengths) for plan in plans for lengths in workloads)
        # Small workloads all get the default pool, and so share compiled steps.
        default = min(Settings.DEFAULT_TOKENS, *(plan.largest_context() for plan in plans))
        max_tokens = max(pages * config.cache.page_size, default)
    return Engine.load(
        config.model.name,
        cache=config.cache.format,
        page_size=config.cache.page_size,
        dtype=config.model.dtype,
        route=config.route,
        max_tokens=max_tokens,
        seed=config.seed,
        tiles=config.kernel.tiles,
        chunk=config.chunk,
        memory=config.memory,
    )


def require_positions(config: Config, length: int) -> None:
    """Refuses, before the weights load, requests that the engine would refuse for their length."""
    if length > (positions := load_config(config.model.name).max_positions):
        raise InputError(f"a request needs {length} positions, but {config.model.name} has {positions}; shorten it")


def describe(engine: Engine, prefill: bool = False) -> dict[str, object]:
    """`prefill` is for a measurement that runs no decode step."""
    return {
        "route": engine.route,
        "kernel": engine.prefill_kernel_name if prefill else engine.kernel_name,
        "dtype": engine.dtype,
        "kv_bytes_per_token": engine.kv_bytes_per_token,
    }
