"""Groups of rows, each times one expert's matrix, in one launch. Weights are the 64-row operand of `wgmma`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.matmul.grouped.cut import ALIGNMENT, Cut
from pallas_kernels.matmul.shape import TILE
from pallas_kernels.mosaic import accumulators, memory, sync
from pallas_kernels.mosaic.accumulators import LAYOUT, iota
from pallas_kernels.mosaic.inline import Ref, unsigned_divmod

type PerResult = Int32[Array, "64 columns"]


class Group(NamedTuple):
    """What a thread block learns from the table."""

    live: Bool[Array, ""]
    expert: Int32[Array, ""]
    first: Int32[Array, ""]
    """Its first row of `x`, which once folded is a multiple of 8."""
    targets: Callable[[PerResult], PerResult]
    """For rows counted from `first`, their rows of the output. A negative one is not stored."""


def multiply_groups(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "experts outputs inputs"],
    table: Int32[Array, " entries"],
    locate: Callable[[Ref, Int32[Array, ""]], Group],
    groups: int,
    cut: Cut,
    out: jax.ShapeDtypeStruct,
) -> Float[Array, "targets width"]:
    """`locate(table, n)` describes group `n`. Rows of the output that no group targets hold anything.

    No row of `x` affects another's result, so those that are not stored may hold anything too.
    """
    steps, stages, tile = cut.depth // cut.block, cut.stages, (TILE, cut.columns)
    per_expert = matrices.shape[1] * cut.fold // TILE

    def grouped_matmul(x: Ref, matrices: Ref, table: Ref, out: Ref, w_smem: Ref, x_smem: Ref, arrived: Ref) -> None:
        number, cta = unsigned_divmod(lax.axis_index("cta"), cut.ctas)
        tiles = [cta + i * cut.ctas if cut.gated else cta * cut.tiles + i for i in range(cut.tiles)]
        sync.follow_previous_launch()
        group = locate(table, number)

        def fetch(step: Array | int) -> None:
            stage, inputs = step % stages, pl.ds(step * cut.block, cut.block)
            for i, index in enumerate(tiles):
                source = matrices.at[pl.ds((group.expert * per_expert + index) * TILE, TILE), inputs]
                plgpu.copy_gmem_to_smem(source, w_smem.at[stage, i], arrived.at[stage])
            rows = pl.ds(pl.multiple_of(group.first * cut.fold, ALIGNMENT), cut.columns)
            plgpu.copy_gmem_to_smem(x.at[rows, inputs], x_smem.at[stage], arrived.at[stage])

        def products(*totals: Ref) -> list[Float32[Array, "64 columns"]]:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage = lax.rem(step, stages)
                plgpu.barrier_wait(arrived.at[stage])
                for i, total in enumerate(totals):
                    plgpu.wgmma(total, w_smem.at[stage, i], x_smem.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < steps)
                def _() -> None:
                    plgpu.commit_smem()  # every warp is done with the stage
                    fetch(step + stages)

            return [accumulators.diagonal_sums(total[...], cut.fold) for total in totals]

        @pl.when(group.live)
        def _() -> None:
            for step in range(stages):
                fetch(step)
            row, row_part = unsigned_divmod(iota(tile, 1), cut.fold)
            targets = group.targets(row)
            results = pl.run_scoped(products, *[plgpu.ACC(tile, jnp.float32)] * cut.tiles)
            if cut.gated:
                gate, up = results
                results = [gate / (1 + jnp.exp(-gate)) * up]
            for index, y in zip(tiles, results, strict=False):
                output, output_part = unsigned_divmod(index * TILE + iota(tile, 0), cut.fold)
                stored = (targets >= 0) & (output_part == 0) & (row_part == 0)
                memory.scatter(out, targets * cut.width + output, y.astype(out.dtype), stored, LAYOUT)

    def operand(*shape: int) -> pl.MemoryRef:
        return plgpu.SMEM((stages, *shape, cut.block), x.dtype, transforms=memory.operand_transforms(cut.block))

    return plgpu.kernel(
        grouped_matmul,
        out_type=jax.ShapeDtypeStruct((out.size,), out.dtype),
        scratch_types=(
            operand(cut.tiles, TILE),
            operand(cut.columns),
            plgpu.Barrier(num_arrivals=cut.tiles + 1, num_barriers=stages),
        ),
        grid=(groups * cut.ctas,),
        grid_names=("cta",),
        compiler_params=sync.PARAMS,
    )(x.reshape(-1, cut.depth), matrices.reshape(-1, cut.depth), table).reshape(out.shape)
