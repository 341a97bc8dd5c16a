"""A ring of shared-memory slots that copies fill ahead of their use.

Pallas's own copies come in multiples of 128 bytes and cost an arrival from every thread. These need 16 bytes and
one arrival per slot, which is what lets 16-token pages of 4-bit codes stream at full speed.

On a card with no bulk copies, a warp moves each copy by `cp.async`, and every thread's pieces arrive on the barrier.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Int32

from pallas_kernels.mosaic import rows
from pallas_kernels.mosaic.inline import (
    INPUT,
    REF,
    SCALAR,
    Ref,
    elements,
    global_address,
    i32,
    inline,
    interpreting,
    shared_address,
    thread_field,
)
from pallas_kernels.mosaic.streams import EVICT_FIRST, leader
from pallas_kernels.mosaic.target import HOPPER, Target


class Ring(NamedTuple):
    """One warpgroup's slots. The `n`-th fill since `open` goes to slot `n % stages`."""

    slots: Ref  # [warpgroups * stages, records, words]
    barriers: Ref  # one per slot
    warpgroup: Int32[Array, ""]
    stages: int
    copies: int  # per fill
    target: Target = HOPPER

    @staticmethod
    def scratch(warpgroups: int, stages: int, records: int, words: int, copies: int) -> tuple[Any, Any]:
        slots = plgpu.SMEM((warpgroups * stages, records, words), jnp.uint16)
        if interpreting():
            return slots, plgpu.Barrier(num_arrivals=copies, num_barriers=warpgroups * stages)
        return slots, plgpu.SMEM((warpgroups * stages, 2), jnp.uint32)

    def open(self) -> None:
        def emit(barrier: ir.Value) -> None:
            ptx = f"mbarrier.init.shared.b64 [$0], {1 if self.target.bulk else 128};"
            mgpu.utils.inline_ptx(ptx, shared_address(barrier), predicate=leader())

        for stage in range(self.stages):
            inline(emit, lambda _: None, [REF])(self.barriers.at[self.warpgroup * self.stages + stage])
        self.target.commit()

    def fill(self, n: Int32[Array, ""], pool: Ref, sources: Int32[Array, " copies"]) -> None:
        """Starts the copies. Each takes its share of the slot from `pool`, seen as `[records, words]`, at its source.

        A `target.commit` must lie between the last read of the slot and this.
        """
        _, records, words = self.slots.shape
        records //= self.copies
        size = 2 * records * words

        # RTX 50 cards have no instruction for a copy to a cluster's memory, and call a routine for it.
        space = "cluster" if self.target.hopper else "cta"

        def in_bulk(pool: ir.Value, slot: ir.Value, barrier: ir.Value, sources: mgpu.FragmentedArray) -> None:
            ptx = f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size * self.copies};"
            mgpu.utils.inline_ptx(ptx, shared_address(barrier), predicate=leader())
            i64, elected = ir.IntegerType.get_signless(64), mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP)
            for turn, source in enumerate(elements(sources)):
                copy = arith.addi(thread_field(5, 2), i32(4 * turn))
                mgpu.utils.inline_ptx(
                    f"cp.async.bulk.shared::{space}.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                    f" [$0], [$1], {size}, [$2], $3;",
                    arith.addi(shared_address(slot), arith.muli(copy, i32(size))),
                    global_address(pool, arith.muli(arith.extui(i64, source), mgpu.c(words, i64))),
                    shared_address(barrier),
                    mgpu.c(EVICT_FIRST, i64),
                    predicate=arith.andi(elected, arith.cmpi(arith.CmpIPredicate.ult, copy, i32(self.copies))),
                )

        def in_pieces(pool: ir.Value, slot: ir.Value, barrier: ir.Value, sources: mgpu.FragmentedArray) -> None:
            i64 = ir.IntegerType.get_signless(64)
            for turn, source in enumerate(elements(sources)):
                copy = arith.addi(thread_field(5, 2), i32(4 * turn))
                with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, copy, i32(self.copies))):
                    start = global_address(pool, arith.muli(arith.extui(i64, source), mgpu.c(words, i64)))
                    _copy_by_warp(start, arith.addi(shared_address(slot), arith.muli(copy, i32(size))), size)
            mgpu.utils.inline_ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", shared_address(barrier))

        def twin(pool: Ref, slot: Ref, barrier: Ref, sources: Array) -> None:
            for copy in range(self.copies):
                *lead, first = (
                    sources[copy] // math.prod(pool.shape[i + 1 : -1]) % pool.shape[i] for i in range(pool.ndim - 1)
                )
                source = pool.at[*lead, pl.ds(first, records)]
                plgpu.copy_gmem_to_smem(source, slot.at[pl.ds(copy * records, records)], barrier)

        stage = self._stage(n)
        inline(in_bulk if self.target.bulk else in_pieces, twin, [INPUT, REF, REF, rows.PER_ROW])(
            pool, self.slots.at[stage], self.barriers.at[stage], sources
        )

    def wait(self, n: Int32[Array, ""]) -> Ref:
        """The slot of the `n`-th fill, once it has arrived."""

        def emit(barrier: ir.Value, parity: mgpu.FragmentedArray) -> None:
            wait = f"mbarrier.{'try' if self.target.bulk else 'test'}_wait.parity.shared.b64 p, [$0], $1;"
            ptx = "{ .reg .pred p; L${:uid}: " + wait + " @!p bra L${:uid}; }"
            mgpu.utils.inline_ptx(ptx, shared_address(barrier), *elements(parity))

        stage, parity = self._stage(n), lax.div(n.astype(jnp.uint32), jnp.uint32(self.stages)) & 1
        inline(emit, lambda barrier, _: plgpu.barrier_wait(barrier), [REF, SCALAR])(self.barriers.at[stage], parity)
        return self.slots.at[stage]

    def _stage(self, n: Int32[Array, ""]) -> Int32[Array, ""]:
        return self.warpgroup * self.stages + lax.rem(n.astype(jnp.uint32), jnp.uint32(self.stages)).astype(jnp.int32)


def _copy_by_warp(source: ir.Value, target: ir.Value, size: int) -> None:
    """Starts to copy `size` bytes, 16 for each lane at a time."""
    own = arith.muli(thread_field(0, 5), i32(16))
    addresses = arith.addi(target, own), mgpu.utils.getelementptr(source, [own], ir.IntegerType.get_signless(8))
    for at in range(0, size, 512):
        inside = arith.cmpi(arith.CmpIPredicate.ult, own, i32(size - at)) if size - at < 512 else None
        mgpu.utils.inline_ptx(f"cp.async.cg.shared.global [$0+{at}], [$1+{at}], 16;", *addresses, predicate=inside)
