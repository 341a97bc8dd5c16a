"""The engine that a config describes, and what a row says of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from experiments.config import Config
from experiments.drafters import drafter_options
from models import ModelConfig, load_config
from models.config import GdnConfig
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat
from research import Engine, plan_memory
from research.engine import MemoryPlan
from research.engine.batch import SLOTS, padded_spans
from research.engine.settings import Settings
from research.measure.experts import experts_kernel
from research.measure.products import matmul_kernels


def memory_plan(config: Config, memory: str | None, drafting: Mapping[str, Any] | None = None) -> MemoryPlan:
    """`drafting` is the config's `drafter_options`, if they are made already."""
    return plan_memory(
        config.model.name,
        weights=config.weights.name,
        cache=config.cache.format,
        page_size=config.cache.page_size,
        dtype=config.model.dtype,
        memory=memory,
        chunk=config.chunk,
        state_dtype=config.model.state_dtype,
        max_requests=config.max_requests,
        **(drafting or drafter_options(config.spec)),
    )


def load_engine(config: Config, *workloads: Sequence[int]) -> Engine:
    """Unless the config sets them, the pool and the states hold any one workload. What cannot fit loads nothing."""
    hybrid = _hybrid(load_config(config.model.name))
    kept = config.cache.format.sink or config.cache.format.recent
    if (hybrid or kept or config.spec.name != "none") and config.max_requests is None:
        config = dataclasses.replace(config, max_requests=min(max(map(len, workloads), default=1), SLOTS))
    max_tokens, drafting = config.max_tokens, drafter_options(config.spec)
    if workloads and max_tokens is None:
        plans = [memory_plan(config, memory, drafting) for memory in dict.fromkeys([config.memory, None])]
        pages = max(
            plan.require(sorted(lengths, reverse=True)[: config.max_requests])
            for plan in plans
            for lengths in workloads
        )
        # Small workloads all get the default pool, and so share compiled steps.
        default = min(Settings.DEFAULT_TOKENS, *(plan.largest_context() for plan in plans))
        max_tokens = max(pages * config.cache.page_size, default)
    return Engine.load(
        config.model.name,
        weights=config.weights.name,
        cache=_serving(config.cache.format, workloads),
        page_size=config.cache.page_size,
        dtype=config.model.dtype,
        route=config.route,
        max_tokens=max_tokens,
        seed=config.seed,
        tiles=config.kernel.tiles,
        kernels=config.kernel.own,
        chunk=config.chunk,
        memory=config.memory,
        state_dtype=config.model.state_dtype,
        max_requests=config.max_requests,
        closing_call=config.closing_call,
        steps_per_dispatch=config.steps_per_dispatch,
        profile=config.profile,
        **drafting,
    )


def _serving(format: CacheFormat, workloads: Sequence[Sequence[int]]) -> CacheFormat:
    """Calibrated for the longest sequence, unless it names its positions."""
    lengths = [int(length) for workload in workloads for length in workload]
    if not lengths or format.calibration is None or format.calibration.positions:
        return format
    calibration = dataclasses.replace(format.calibration, positions=max(lengths))
    return dataclasses.replace(format, calibration=calibration)


def require_positions(config: Config, length: int) -> None:
    """Refuses, before the weights load, requests that the engine would refuse for their length."""
    if length > (positions := load_config(config.model.name).max_positions):
        raise InputError(f"a request needs {length} positions, but {config.model.name} has {positions}; shorten it")


def describe(engine: Engine, prefill: bool = False, batch: int = 1) -> dict[str, object]:
    """`prefill` is for a measurement that runs no decode step, and `batch` the most sequences in one."""
    columns: dict[str, object] = {
        "weights_origin": engine.weights_origin,
        "weights": engine.weights_name,
        "route": engine.route,
        "kernel": engine.attention_kernel_name(prefill, batch),
        "profile": engine.profile_name,
        "dtype": engine.dtype,
        "kv_bytes_per_token": engine.kv_bytes_per_token,
    }
    if gdn := engine.gdn_kernel_name(prefill, batch):
        columns["gdn_kernel"] = gdn
    rows = engine.chunk if prefill else padded_spans(batch, 1)
    columns["matmul_kernel"] = matmul_kernels(engine, rows)
    if any(engine.kernels) and not prefill:
        names = engine.prefill_kernel_name, engine.gdn_kernel_name(prefill=True), matmul_kernels(engine, engine.chunk)
        columns["prefill_kernels"] = " ".join(filter(None, names))
    if experts := experts_kernel(engine, rows):
        columns["experts_kernel"] = experts
    if gdn or not engine.settings.closing_call:
        columns["closing_call"] = engine.settings.closing_call
    if engine.settings.steps_per_dispatch > 1:
        columns["steps_per_dispatch"] = engine.settings.steps_per_dispatch
    if about := engine.calibrated.about:
        columns |= {"calibration_text": about.text, "calibration_sha256": about.text_sha256}
        columns["calibration_positions"] = engine.calibrated.positions
    if engine.drafter is not None:
        columns |= {"draft_len": engine.draft_len, "spec_weights_origin": engine.drafter.weights_origin}
    return columns | describe_states(engine.memory, engine.model.config, engine.settings.state_dtype)


def describe_states(plan: MemoryPlan, model: ModelConfig, state_dtype: str) -> dict[str, object]:
    return {**({"state_dtype": state_dtype} if _hybrid(model) else {}), "state_bytes_per_sequence": plan.sequence_bytes}


def _hybrid(model: ModelConfig) -> bool:
    return any(isinstance(layer.mixer, GdnConfig) for layer in model.layers)
