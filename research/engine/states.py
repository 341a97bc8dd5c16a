"""What a sequence has beside its pages, GDN states and 16-bit tokens, and its copies to and from the host."""

import functools
from dataclasses import dataclass
from operator import getitem

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding
from jaxtyping import Array, Int, Shaped

from pallas_kernels.attention import PagedCache, PageLayout
from pallas_kernels.attention.kept import Kept
from pallas_kernels.gdn import GdnShape, GdnState
from research.engine.speculation.store import DraftPool


@dataclass(frozen=True)
class StateLayout:
    """The state of one GDN layer. `dtype` is the model's."""

    shape: GdnShape
    state_dtype: str
    dtype: str

    @property
    def slot_bytes(self) -> int:
        return GdnState.slot_bytes(self.shape, self.state_dtype, self.dtype)


type Layout = PageLayout | StateLayout
type Pool = PagedCache | GdnState | DraftPool
"""A layer's pages, its state for each slot, or a drafter's pages."""
type Saved = dict[str, Shaped[Array, " values"]]
"""One slot and one page of every layer, end to end. A transfer has a fixed cost, so there is one array per dtype."""


def empty_pool(layout: Layout, pages: int, slots: int) -> Pool:
    if isinstance(layout, PageLayout):
        return PagedCache.empty(layout, pages, slots)
    return GdnState.empty(layout.shape, slots, layout.state_dtype, layout.dtype)


def has_slots(pool: Pool) -> bool:
    return isinstance(pool, GdnState) or (isinstance(pool, PagedCache) and pool.kept is not None)


def save(pools: tuple[Pool, ...], slot: int, page: int) -> Saved:
    """Seals the slot just before its last token, and starts the copy to the host. It waits for nothing."""
    return jax.device_put(_gather(pools, slot, page), _memory("pinned_host"))


def restore(pools: tuple[Pool, ...], slot: int, page: int, saved: Saved) -> tuple[Pool, ...]:
    """The pools are donated. It waits for nothing, not even for the copy that `save` started."""
    return _scatter(pools, slot, page, jax.device_put(saved, _memory("device")))


def pin[T](tree: T) -> T:
    """Commits arrays to the device, as `restore` does. Otherwise a step would compile again after the first restore."""
    return jax.device_put(tree, _memory("device"))


@functools.cache
def reserve_host_memory(size: int) -> None:
    """Locking pages is slow, and JAX keeps those that it has locked. So this spares the first saves the wait."""
    jax.block_until_ready(jax.device_put(np.zeros(size // 4, np.uint32), _memory("pinned_host")))


def _memory(kind: str) -> Sharding:
    return make_single_device_sharding(jax.devices()[0], memory_kind=kind)


def _parts(pools: tuple[Pool, ...], slot: Int[Array, ""], page: Int[Array, ""]) -> list[Pool]:
    return [
        pool.seal(slot) if isinstance(pool, GdnState) else jax.tree.map(getitem, pool, _places(pool, slot, page))
        for pool in pools
    ]


def _places(pool: Pool, slot: Int[Array, ""], page: Int[Array, ""]) -> Pool:
    """For each of the pool's arrays, the index of the sequence's part."""

    def place(part: Kept | Array) -> Kept | Array:
        return Kept(slot, part.format) if isinstance(part, Kept) else page

    return jax.tree.map(place, pool, is_leaf=lambda part: isinstance(part, Kept))


@jax.jit
def _gather(pools: tuple[Pool, ...], slot: Int[Array, ""], page: Int[Array, ""]) -> Saved:
    leaves = jax.tree.leaves(_parts(pools, slot, page))
    names = {x.dtype.name for x in leaves}
    return {name: jnp.concatenate([x.ravel() for x in leaves if x.dtype.name == name]) for name in names}


@jax.jit(donate_argnums=0)
def _scatter(pools: tuple[Pool, ...], slot: Int[Array, ""], page: Int[Array, ""], saved: Saved) -> tuple[Pool, ...]:
    ends = dict.fromkeys(saved, 0)

    def take(part: jax.ShapeDtypeStruct) -> Array:
        name = part.dtype.name
        ends[name] += part.size
        return saved[name][ends[name] - part.size : ends[name]].reshape(part.shape)

    parts = jax.tree.map(take, jax.eval_shape(_parts, pools, slot, page))
    return tuple(
        pool.restore(slot, part)
        if isinstance(pool, GdnState)
        else jax.tree.map(lambda x, at, saved: x.at[at].set(saved), pool, _places(pool, slot, page), part)
        for pool, part in zip(pools, parts, strict=True)
    )
