"""A thread per token: moving each token's 16-byte strips from global memory into a `wgmma` operand in shared memory.

Tiles are those of `pairs`. Thread `32 * warp + lane` has token number `token()`; a strip is four of its registers.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Int32

from pallas_kernels.mosaic import pairs, unswizzled
from pallas_kernels.mosaic.inline import (
    INPUT,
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
from pallas_kernels.mosaic.pairs import Pairs

COUNT = 128
_EACH = (4, 8, 4)

type PerToken = Int32[Array, "4 8 4"]


def token() -> PerToken:
    return 32 * pairs.iota(_EACH, 0) + 4 * pairs.iota(_EACH, 1) + pairs.iota(_EACH, 2)


def load_strips(pool: Ref, record: PerToken, word: PerToken, offsets: Sequence[int]) -> list[Pairs]:
    """For each offset, the 8 words from `word + offset` on in each token's record of `pool`."""
    result = tile((4, 8, 16), jnp.uint32, pairs.LAYOUT)

    def emit(pool: ir.Value, record: mgpu.FragmentedArray, word: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        start, types = _address(pool, record, word), [ir.IntegerType.get_signless(32)] * 4
        loads = (f"ld.global.cg.v4.b32 {{$0,$1,$2,$3}}, [$4+{2 * offset}];" for offset in offsets)
        registers = (mgpu.utils.inline_ptx(ptx, start, result_types=types, has_side_effects=True) for ptx in loads)
        return [from_registers(four, result) for four in registers]

    def twin(pool: Ref, record: PerToken, word: PerToken) -> list[Pairs]:
        records = pool[...].reshape(-1, pool.shape[-1])
        strips = (records[record[..., None], word[..., None] + offset + jnp.arange(8)] for offset in offsets)
        return [
            lax.bitcast_convert_type(x.reshape(*_EACH, 4, 2), jnp.uint32).swapaxes(2, 3).reshape(4, 8, 16)
            for x in strips
        ]

    return inline(emit, twin, [INPUT, pairs.LAYOUT, pairs.LAYOUT], [result] * len(offsets))(pool, record, word)


def load_halves(pool: Ref, record: PerToken, word: PerToken, offsets: Sequence[int]) -> list[Pairs]:
    """For each offset, the one word at `word + offset`, in the low half of a register."""
    result = tile(_EACH, jnp.uint32, pairs.LAYOUT)

    def emit(pool: ir.Value, record: mgpu.FragmentedArray, word: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        start, wide = _address(pool, record, word), ir.IntegerType.get_signless(32)
        loads = (f"ld.global.cg.u16 $0, [$1+{2 * offset}];" for offset in offsets)
        registers = (mgpu.utils.inline_ptx(ptx, start, result_types=wide, has_side_effects=True) for ptx in loads)
        return [from_registers([register], result) for register in registers]

    def twin(pool: Ref, record: PerToken, word: PerToken) -> list[Pairs]:
        records = pool[...].reshape(-1, pool.shape[-1])
        return [records[record, word + offset].astype(jnp.uint32) for offset in offsets]

    types = [INPUT, pairs.LAYOUT, pairs.LAYOUT]
    return inline(emit, twin, types, [result] * len(offsets))(pool, record, word) if offsets else []


def store_strips(operand: Ref, strips: Sequence[Pairs]) -> None:
    """Fills one of `unswizzled.blocks`; strip `i` is channels `8 i` to `8 i + 7`."""

    def emit(operand: ir.Value, *strips: mgpu.FragmentedArray) -> None:
        for index, strip in enumerate(strips):
            target = _target(operand, len(strips), index)
            mgpu.utils.inline_ptx("st.shared.v4.b32 [$0], {$1,$2,$3,$4};", target, *elements(strip))

    def twin(operand: Ref, *strips: Pairs) -> None:
        by_token = jnp.concatenate([x.reshape(4, 8, 4, 4).swapaxes(2, 3).reshape(COUNT, 4) for x in strips], axis=1)
        words = lax.bitcast_convert_type(by_token, operand.dtype).reshape(-1, 16, len(strips), 8)
        operand[...] = words.swapaxes(1, 2).reshape(operand.shape)

    inline(emit, twin, [unswizzled.block_type(operand), *[pairs.LAYOUT] * len(strips)])(operand, *strips)


def copy_strips(operand: Ref, pool: Ref, record: PerToken, word: PerToken, offsets: Sequence[int]) -> None:
    """`store_strips(operand, load_strips(...))` that passes through no register."""

    def emit(operand: ir.Value, pool: ir.Value, record: mgpu.FragmentedArray, word: mgpu.FragmentedArray) -> None:
        start = _address(pool, record, word)
        for index, offset in enumerate(offsets):
            ptx = f"cp.async.cg.shared.global [$0], [$1+{2 * offset}], 16;"
            mgpu.utils.inline_ptx(ptx, _target(operand, len(offsets), index), start)
        mgpu.utils.inline_ptx("cp.async.wait_all;")

    def twin(operand: Ref, *source: Ref) -> None:
        store_strips(operand, load_strips(source[0], source[1], source[2], offsets))

    inline(emit, twin, [unswizzled.block_type(operand), INPUT, pairs.LAYOUT, pairs.LAYOUT])(operand, pool, record, word)


def _address(pool: ir.Value, record: mgpu.FragmentedArray, word: mgpu.FragmentedArray) -> ir.Value:
    i64 = ir.IntegerType.get_signless(64)
    number, within = (arith.extui(i64, *elements(x)) for x in (record, word))
    return global_address(pool, arith.addi(arith.muli(number, mgpu.c(ir.MemRefType(pool.type).shape[-1], i64)), within))


def _target(operand: ir.Value, strips: int, strip: int) -> ir.Value:
    """Where a thread's strip goes. Tiles of 8 tokens by one strip take 128 bytes."""
    tile_number = arith.addi(arith.muli(thread_field(3, 4), i32(strips)), i32(strip))
    offset = arith.addi(arith.muli(tile_number, i32(128)), arith.muli(thread_field(0, 3), i32(16)))
    return arith.addi(shared_address(operand), offset)
