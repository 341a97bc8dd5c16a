"""experiment=compare"""

from experiments import attention, perplexity
from experiments.config import Config
from pallas_kernels.routes import resolve_route
from research.results import Row


def run(config: Config) -> list[Row]:
    """Every format, or `cache` beside bf16: size, quality and, on the GPU kernels, attention time."""
    [quality] = perplexity.run(config)
    # The reference route's time says nothing of a format's speed in a kernel.
    speed = {} if resolve_route(config.route) == "reference" else attention.time_kernel(config)
    return [{**quality, **speed}]
