"""The engine's decode step with another library's attention on a contiguous cache, as the baseline for paging."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from models.config import AttentionConfig, ModelConfig
from pallas_kernels.attention import Attention, Batch, HeadNorm, Heads, PageLayout
from pallas_kernels.errors import InputError
from research.engine import Engine
from research.engine.batch import StepBatch
from research.engine.step import Outputs, State, Weights, make_step


class _Caches(NamedTuple):
    pool: Any
    keys: Float[Array, "1 tokens kv_heads dim"]
    values: Float[Array, "1 tokens kv_heads dim"]

    @property
    def layout(self) -> PageLayout:
        return self.pool.layout

    def settled(self) -> "_Caches":
        return self._replace(pool=self.pool.settled())


@dataclasses.dataclass(frozen=True)
class _Unpaged(Attention):
    """Keeps our fused append, so that the steps differ in their attention alone."""

    def ingest(self, heads: Heads, norm: HeadNorm | None, cache: Any, batch: Batch) -> tuple[Array, Any]:
        q, pool = super().ingest(heads, norm, cache.pool, batch)
        return q, cache._replace(pool=pool)

    def __call__(
        self, q: Array, cache: Any, batch: Batch, *, scale: float, window: int | None = None, causal: bool = True
    ) -> Array:
        return jax.nn.dot_product_attention(q, cache.keys, cache.values, scale=scale, implementation=library())


def library() -> Any:
    """Whose attention runs."""
    return "cudnn" if jax.default_backend() == "gpu" else "xla"


def unpaged_layers(name: str, config: ModelConfig, context: int) -> list[AttentionConfig]:
    """Refuses a model with a layer that is not full attention over `context` tokens."""
    mixers = [layer.mixer for layer in config.layers]
    full = [mixer for mixer in mixers if isinstance(mixer, AttentionConfig) and (mixer.window or context) >= context]
    if len(full) < len(mixers):
        raise InputError(f"the unpaged step has no GDN, MLA or sliding window, which {name} needs")
    return full


def unpaged(engine: Engine, context: int, seed: int = 0) -> Engine:
    """A copy to time on one sequence. Its attention reads `context` random tokens, so its answers mean nothing."""
    if library() == "cudnn" and engine.dtype != "bfloat16":
        raise InputError(f"cuDNN's attention takes no {engine.dtype}; choose model.dtype=bfloat16")
    held = []
    for mixer in unpaged_layers(engine.model_name, engine.model.config, context):
        shape = (2, 1, context, mixer.kv_heads, mixer.head_dim)
        held.append(tuple(jax.random.normal(jax.random.key(seed), shape, engine.dtype)))
    mixers, steps = [_Unpaged(engine.route)] * len(held), engine.settings.steps_per_dispatch
    inner = make_step(mixers, engine.model.end_tokens, engine.matmul, steps)

    def step(weights: Weights, state: State, batch: StepBatch) -> tuple[Outputs, State]:
        caches: Any = tuple(_Caches(pool, *arrays) for pool, arrays in zip(state.pools, held, strict=True))
        outputs, state = inner(weights, state._replace(pools=caches), batch)
        caches = state.pools
        held[:] = [cache[1:] for cache in caches]
        return outputs, state._replace(pools=tuple(cache.pool for cache in caches))

    baseline = copy.copy(engine)
    baseline.step = step
    return baseline
