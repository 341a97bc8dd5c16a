"""The engine that a config describes, and what a row says of it."""

from experiments.config import Config
from research import Engine


def load_engine(config: Config) -> Engine:
    return Engine.load(
        config.model.name,
        cache=config.cache.format,
        page_size=config.cache.page_size,
        dtype=config.model.dtype,
        route=config.route,
        max_tokens=config.max_tokens,
        seed=config.seed,
        tiles=config.kernel.tiles,
    )


def describe(engine: Engine) -> dict[str, object]:
    return {
        "route": engine.route,
        "kernel": engine.kernel_name,
        "dtype": engine.dtype,
        "kv_bytes_per_token": engine.kv_bytes_per_token,
    }
