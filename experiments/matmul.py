"""experiment=matmul"""

import dataclasses

from experiments.config import Config
from models import load_config
from models.config import FeedForwardConfig
from pallas_kernels.errors import InputError
from research.engine.profiles import find_profile
from research.measure.matmul import Product, time_bf16, time_matmul
from research.results import Row


def run(config: Config) -> list[Row]:
    """Time of a feed-forward's products on `batch` rows with the chosen `weights`, beside the fastest in bf16."""
    return [_measure(config, workload, product) for workload, product in _products(config).items()]


def _products(config: Config) -> dict[str, Product]:
    rows, weights, inputs, outputs = config.batch, config.weights.name, config.matmul.inputs, config.matmul.outputs
    if (inputs is None) != (outputs is None):
        raise InputError("give both matmul.inputs and matmul.outputs, or neither for the model's shapes")
    if inputs is not None and outputs is not None:
        return {"projection": Product(rows, inputs, outputs, weights)}
    model = load_config(config.model.name)
    widths = [layer.feed_forward.width for layer in model.layers if isinstance(layer.feed_forward, FeedForwardConfig)]
    if not widths:
        raise InputError(f"{config.model.name} has no dense feed-forward; give matmul.inputs and matmul.outputs")
    return {
        "projection": Product(rows, model.hidden, widths[0], weights),
        "gate_up": Product(rows, model.hidden, 2 * widths[0], weights, norm=True, gated=True),
        "down": Product(rows, widths[0], model.hidden, weights),
    }


def _measure(config: Config, workload: str, product: Product) -> Row:
    profile, own = find_profile(config.profile, config.route), config.kernel.own.matmul
    timing = time_matmul(product, config.route, config.matmul.packed_tiles, config.seed, profile, own)
    plain, measured = time_bf16(product, config.route, config.seed), dataclasses.asdict(timing)
    tiles = measured.pop("tiles") or {}
    about = {"weights_origin": "random", "dtype": "bfloat16", "batch": product.rows, "workload": workload}
    return {
        **about,
        "profile": profile.name,
        "inputs": product.inputs,
        "outputs": product.outputs,
        **measured,
        **tiles,
        "bf16_kernel": plain.kernel,
        "bf16_us_per_call": plain.us_per_call,
        "speedup_over_bf16": plain.us_per_call / timing.us_per_call,
    }
