"""experiment=moe"""

import dataclasses

from experiments.config import Config
from models import load_config
from models.config import MoeConfig
from pallas_kernels.errors import InputError
from research.measure.moe import PARTS, time_moe
from research.results import Row


def run(config: Config) -> list[Row]:
    """Time of one layer's routed experts on `batch` tokens, and of one of their projections."""
    model = load_config(config.model.name)
    moe = next((layer.feed_forward for layer in model.layers if isinstance(layer.feed_forward, MoeConfig)), None)
    if moe is None:
        raise InputError(f"{config.model.name} has no experts; choose a MoE model, such as model=qwen36_35b_a3b")
    about = {"weights_origin": "random", "dtype": "bfloat16", "batch": config.batch}
    shape = {"experts": moe.experts, "top": moe.top, "hidden": model.hidden, "expert_width": moe.width}
    timings = {part: time_moe(moe, model.hidden, config.batch, part, config.route, config.seed) for part in PARTS}
    return [{**about, "workload": part, **shape, **dataclasses.asdict(timing)} for part, timing in timings.items()]
