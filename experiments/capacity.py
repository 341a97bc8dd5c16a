"""experiment=capacity"""

import numpy as np

from experiments.config import Config
from experiments.engines import describe_states, memory_plan
from models import load_config
from models.model import load_packing
from models.quantized.packing import weights_name
from research.measure.trace import builtin_trace, read_trace, reserved_tokens
from research.results import Row

_STEP, _LONGEST = 4096, 1_048_576


def run(config: Config) -> list[Row]:
    """What fits the device, or a card of size `memory`, and what pages waste. Planned: no weights are loaded."""
    trace = builtin_trace(config.seed) if config.data.path is None else read_trace(config.data.path)
    plan = memory_plan(config, config.memory)
    plan.require([1])
    token_bytes = plan.page_bytes // plan.page_size
    used, reserved = int(trace.sum()), reserved_tokens(trace, plan.page_size)
    return [
        {
            "weights": weights_name(load_packing(config.model.name, config.weights.name)),
            "route": "none",
            "kernel": "none",
            "dtype": plan.dtype,
            "kv_bytes_per_token": token_bytes,
            **describe_states(plan, load_config(config.model.name), config.model.state_dtype),
            "budget_bytes": plan.budget.usable,
            "model_bytes": plan.weights,
            "state_bytes": plan.states,
            "scratch_bytes": plan.scratch,
            "pool_bytes": plan.pages * plan.page_bytes,
            "context": config.context,
            "sequences": plan.sequences(config.context),
            "batch": config.batch,
            "largest_context": min(plan.largest_context(config.batch) // _STEP * _STEP, _LONGEST),
            "max_positions": load_config(config.model.name).max_positions,
            "data": config.data.path or "built-in trace",
            "requests": len(trace),
            "median_tokens": float(np.median(trace)),
            "used_bytes": used * token_bytes,
            "reserved_bytes": reserved * token_bytes,
            "reserved_over_used": reserved / used,
        }
    ]
