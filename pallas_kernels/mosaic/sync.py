"""What the threads of a warpgroup decide together, and how one launch waits for another."""

import functools
from typing import Literal

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.mosaic.inline import REF, SCALAR, Layout, Ref, elements, inline, interpreting, tile

type Reduction = Literal["max", "add"]

PARAMS = plgpu.CompilerParams(
    approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
)


def anywhere(flags: Bool[Array, "..."], layout: Layout) -> Bool[Array, ""]:
    """`flags.any()`. Also a barrier for the warpgroup."""

    def emit(flags: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        found = mgpu.utils.inline_ptx(
            "bar.red.or.pred $0, $1, 128, $2;",
            mgpu.utils.warpgroup_barrier_idx(sync=False),
            functools.reduce(arith.ori, elements(flags)),
            result_types=ir.IntegerType.get_signless(1),
            has_side_effects=True,
            convergent=True,
        )
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return inline(emit, jnp.any, [layout], tile((), jnp.bool_, SCALAR))(flags)


def reduce_columns(
    op: Reduction, x: Float32[Array, "rows columns"], scratch: Ref, layout: Layout
) -> Float32[Array, " columns"]:
    """Reduces over rows, and so across warps. Pallas's own would share one scratch between all warpgroups."""

    def emit(x: mgpu.FragmentedArray, scratch: ir.Value) -> mgpu.FragmentedArray:
        return x.reduce(op, 0, scratch=scratch)

    def twin(x: Array, _: Ref) -> Array:
        return x.max(0) if op == "max" else x.sum(0)

    return inline(emit, twin, [layout, REF], tile(x.shape[1:], x.dtype, layout.reduce(0)))(x, scratch)


def await_turn(warpgroup: Int32[Array, ""]) -> None:
    """Waits until the other of the first two warpgroups passes the turn. Turns only schedule: no data depends on them.

    The compiler moves arithmetic across this, so call it right after a wait or a branch.
    """
    _turn("bar.sync", warpgroup)


def pass_turn(warpgroup: Int32[Array, ""]) -> None:
    _turn("bar.arrive", 1 - warpgroup)


def _turn(instruction: str, warpgroup: Int32[Array, ""]) -> None:
    def emit(barrier: mgpu.FragmentedArray) -> None:
        mgpu.utils.inline_ptx(f"{instruction} $0, 256;", *elements(barrier), convergent=True)

    inline(emit, lambda _: None, [SCALAR])(14 + warpgroup)


def follow_previous_launch() -> None:
    """Waits for the launch before this one, and lets the next start its own wait. Call before any global access."""
    if not interpreting():
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()
