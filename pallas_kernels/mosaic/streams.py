"""Contiguous tiles of global memory that a kernel reads or writes once, through registers or by bulk copies.

A bulk copy here needs no tensor map, and its lines are the first to leave L2.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Bool, Shaped

from pallas_kernels.mosaic.inline import (
    INPUT,
    REF,
    SCALAR,
    Layout,
    Ref,
    elements,
    from_registers,
    global_address,
    i32,
    inline,
    shared_address,
    thread_field,
    tile,
)

EVICT_FIRST = 0x12F0000000000000  # The L2 policy for bytes that are read once, as `createpolicy` gives it.


def load(ref: Ref, layout: Layout, where: Bool[Array, ""]) -> Shaped[Array, "rows columns"]:
    """`ref[...]`, or zeros. The layout's vectors have 16 bytes."""
    result = tile(ref.shape, ref.dtype, layout)

    def emit(ref: ir.Value, where: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (start, offsets), word, registers = _places(ref, layout), ir.IntegerType.get_signless(32), []
        clear = " ".join(f"mov.b32 ${i}, 0;" for i in range(4))
        for offset in offsets:
            ptx = f"{clear} @$5 ld.global.L1::no_allocate.v4.b32 {{$0,$1,$2,$3}}, [$4+{offset}];"
            words = mgpu.utils.inline_ptx(ptx, start, *elements(where), result_types=[word] * 4, has_side_effects=True)
            registers.append(vector.from_elements(ir.VectorType.get((4,), word), words))
        return from_registers(registers, result)

    return inline(emit, lambda ref, where: jnp.where(where, ref[...], 0), [INPUT, SCALAR], result)(ref, where)


def store(ref: Ref, values: Shaped[Array, "rows columns"], layout: Layout) -> None:
    """`ref[...] = values`. The layout's vectors have 16 bytes."""

    def emit(ref: ir.Value, values: mgpu.FragmentedArray) -> None:
        start, offsets = _places(ref, layout)
        for offset, register in zip(offsets, values.registers.flat, strict=True):
            words = vector.bitcast(ir.VectorType.get((4,), ir.IntegerType.get_signless(32)), register)
            ptx = f"st.global.v4.b32 [$0+{offset}], {{$1,$2,$3,$4}};"
            mgpu.utils.inline_ptx(ptx, start, *(vector.extract(words, [], [i]) for i in range(4)))

    inline(emit, _assign, [REF, layout])(ref, values)


def barriers(count: int) -> Any:
    """Scratch for barriers that are each used once."""
    return plgpu.SMEM((count, 2), jnp.uint32)


def open_barrier(barrier: Ref) -> None:
    """One warpgroup opens it. Other threads must meet that warpgroup before they use it."""

    def emit(barrier: ir.Value) -> None:
        mgpu.utils.inline_ptx("mbarrier.init.shared.b64 [$0], 1;", shared_address(barrier), predicate=leader())
        mgpu.utils.inline_ptx("fence.mbarrier_init.release.cluster;")

    inline(emit, lambda _: None, [REF])(barrier)


def copy_in(source: Ref, target: Ref, barrier: Ref) -> None:
    """Starts a bulk copy to shared memory that nothing has used."""
    size = math.prod(source.shape) * source.dtype.itemsize

    def emit(source: ir.Value, target: ir.Value, barrier: ir.Value) -> None:
        ptx = f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};"
        mgpu.utils.inline_ptx(ptx, shared_address(barrier), predicate=leader())
        kind = "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        ptx = f"cp.async.bulk.{kind} [$0], [$1], {size}, [$2], 0x{EVICT_FIRST:X};"
        addresses = shared_address(target), global_address(source, i32(0)), shared_address(barrier)
        mgpu.utils.inline_ptx(ptx, *addresses, predicate=leader())

    inline(emit, lambda source, target, _: _assign(target, source[...]), [INPUT, REF, REF])(source, target, barrier)


def await_copy_in(barrier: Ref) -> None:
    def emit(barrier: ir.Value) -> None:
        ptx = "{ .reg .pred p; L${:uid}: mbarrier.try_wait.parity.shared.b64 p, [$0], 0; @!p bra L${:uid}; }"
        mgpu.utils.inline_ptx(ptx, shared_address(barrier))

    inline(emit, lambda _: None, [REF])(barrier)


def copy_out(source: Ref, target: Ref) -> None:
    """Starts a bulk copy of what this warpgroup has written to shared memory."""
    size = math.prod(source.shape) * source.dtype.itemsize

    def emit(source: ir.Value, target: ir.Value) -> None:
        ptx = f"cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [$0], [$1], {size}, 0x{EVICT_FIRST:X};"
        mgpu.utils.inline_ptx(ptx, global_address(target, i32(0)), shared_address(source), predicate=leader())

    plgpu.commit_smem()
    inline(emit, lambda source, target: _assign(target, source[...]), [REF, REF])(source, target)


def await_copies_out() -> None:
    """Until they have read shared memory, which must be before the warpgroup ends."""

    def emit() -> None:
        mgpu.utils.inline_ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")

    inline(emit, lambda: None, [])()


def leader() -> ir.Value:
    """Whether this is the first thread of its warpgroup."""
    return arith.cmpi(arith.CmpIPredicate.eq, thread_field(0, 7), i32(0))


def _assign(ref: Ref, values: Array) -> None:
    ref[...] = values


def _places(ref: ir.Value, layout: Layout) -> tuple[ir.Value, list[int]]:
    """The address of this thread's first register, and the bytes from there to each."""
    kind, tiled = ir.MemRefType(ref.type), layout.to_mgpu()
    shape, size = tuple(kind.shape), mgpu.bytewidth(kind.element_type)
    row, column = (arith.index_castui(i32(0).type, x) for x in next(iter(tiled.thread_idxs(shape))))
    places = (tiled.tiling.untile_indices(index) for index in np.ndindex(tiled.registers_shape(shape)))
    start = global_address(ref, arith.addi(arith.muli(row, i32(shape[1])), column))
    return start, [(row * shape[1] + column) * size for row, column in places]
