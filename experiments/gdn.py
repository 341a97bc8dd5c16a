"""experiment=gdn"""

import dataclasses

from experiments.config import Config
from models import load_config
from models.config import GdnConfig
from pallas_kernels.errors import InputError
from research.engine.profiles import find_profile
from research.measure.gdn import time_gdn
from research.results import Row


def run(config: Config) -> list[Row]:
    """Time of one Gated DeltaNet layer on `batch` sequences of `attention.rows` rows; over 16 rows is prefill."""
    mixers = (layer.mixer for layer in load_config(config.model.name).layers)
    shape = next((mixer for mixer in mixers if isinstance(mixer, GdnConfig)), None)
    if shape is None:
        raise InputError(f"{config.model.name} has no GDN layer; choose a hybrid model, such as model=qwen38_27b")
    rows, state_dtype = config.attention.rows, config.model.state_dtype
    profile, own = find_profile(config.profile, config.route), config.kernel.own.gdn
    timing = time_gdn(shape, config.batch, rows, state_dtype, config.route, seed=config.seed, profile=profile, own=own)
    about = {"workload": f"{config.batch}x{rows}", "batch": config.batch, "rows": rows, "state_dtype": state_dtype}
    about |= {"weights_origin": "random", "profile": profile.name}
    return [{**about, **dataclasses.asdict(shape), **dataclasses.asdict(timing)}]
