"""Paged decode attention over the bf16 cache, for an H100. docs/own-kernels.md takes it through four steps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention import AttentionCall, Batch, PagedCache
from pallas_kernels.attention.cache import RECORD
from pallas_kernels.formats import FORMATS
from pallas_kernels.mosaic import memory, unswizzled
from pallas_kernels.mosaic.accumulators import LAYOUT, iota, spread, zeros
from pallas_kernels.mosaic.inline import Ref
from pallas_kernels.own import serves

ROWS = 64  # of a `wgmma` product
STEPS = {
    1: {},
    2: {"ctas": 132},
    3: {"ctas": 132, "stages": 3},
    4: {"ctas": 132, "stages": 3, "block": 128},
}


def plain_decode(call: AttentionCall) -> bool:
    layout = call.layout
    fits = layout.head_dim in (64, 128) and call.heads <= ROWS * layout.kv_heads and not layout.latent
    return fits and layout.format == FORMATS["bf16"] and call.width == 1 and call.window is None


@serves(plain_decode)
def paged_decode(
    q: Float[Array, "spans 1 heads dim"],
    cache: PagedCache,
    batch: Batch,
    *,
    scale: float,
    window: None,
    causal: bool,
    ctas: int = 1,
    stages: int = 1,
    block: int = 64,
) -> Float[Array, "spans 1 heads dim"]:
    """Aims for `ctas` thread blocks, each with `stages` blocks of `block` tokens in shared memory."""
    (spans, _, heads, dim), kv_heads, page_size = q.shape, cache.layout.kv_heads, cache.layout.page_size
    group, strips = heads // kv_heads, dim // 8
    most_blocks = pl.cdiv(batch.tables.shape[1] * page_size, block)
    parts = max(1, min(ctas // (spans * kv_heads), most_blocks))  # of each sequence and KV head
    piece = math.gcd(block, page_size)  # tokens in a copy, which cannot cross a page's edge

    def kernel(q: Ref, pool: Ref, batch: Ref, outs: Ref, logs: Ref, *scratch: Ref) -> None:
        q_smem, keys, values, arrived = scratch
        span, head, part = (lax.axis_index(name) for name in ("span", "head", "part"))
        length = (batch.starts[span] + 1) * batch.rows[span]  # An empty span has 0 rows, and reads nothing.
        blocks = pl.cdiv(length, block)
        first, end = lax.div(part * blocks, parts), lax.div((part + 1) * blocks, parts)

        def first_record(token: Array) -> Array:
            """Past the sequence's end the table holds anything, so a piece there repeats the last one."""
            token = jnp.minimum(token, lax.div(length - 1, piece) * piece)
            page = batch.tables[span, lax.div(token, page_size)]
            return (page * kv_heads + head) * (page_size // RECORD) + lax.div(lax.rem(token, page_size), RECORD)

        def fetch(number: Array) -> None:
            @pl.when(number < end)
            def _() -> None:
                slot, count = lax.rem(number - first, stages), piece // RECORD
                for i, record in enumerate([first_record(number * block + at) for at in range(0, block, piece)]):
                    for side, smem in enumerate((keys, values)):
                        source = pool.at[pl.ds(record, count), pl.ds(side * strips, strips)]
                        plgpu.copy_gmem_to_smem(source, smem.at[slot].at[pl.ds(i * count, count)], arrived.at[slot])

        def add_block(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, peak, total = carry
            slot, written = lax.rem(number - first, stages), length - number * block
            plgpu.barrier_wait(arrived.at[slot])

            @pl.when(written < block)
            def _() -> None:
                unswizzled.clear_from(values.at[slot], written)  # The rest may be NaN, and 0 * NaN is NaN.
                plgpu.commit_smem()

            scores = unswizzled.finish(unswizzled.start_scores(q_smem.at[0], keys.at[slot]))
            scores = jnp.where(iota(scores.shape, 1) < written, scores * (scale * math.log2(math.e)), -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - spread(new_peak, 0, scores.shape))
            total = total * decay + weights.sum(axis=1)
            out *= spread(decay, 0, out.shape)
            out = unswizzled.finish(unswizzled.start_sum(out, weights.astype(jnp.bfloat16), values.at[slot]))
            plgpu.commit_smem()  # All four warps are done with the slot before a copy overwrites it.
            fetch(number + stages)
            return out, new_peak, total

        for ahead in range(stages):
            fetch(first + ahead)

        # The rows of the products are the query heads of this KV head. Spare rows repeat the last.
        row, channel = iota((ROWS, dim), 0), iota((ROWS, dim), 1)
        queries = memory.gather(q.at[span], (head * group + jnp.minimum(row, group - 1)) * dim + channel, LAYOUT)
        unswizzled.store(q_smem.at[0], queries.astype(jnp.bfloat16))
        plgpu.commit_smem()

        zero = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), LAYOUT.reduce(1))
        out, peak, total = lax.fori_loop(first, end, add_block, (zeros(ROWS, dim), zero - 1e30, zero))

        total = jnp.maximum(total, 1e-30)  # A part with no block leaves zeros, and a weight of 0 in the merge.
        out *= spread(1 / total, 0, out.shape)
        memory.scatter(outs.at[span, head, part], row * dim + channel, out, row < group, LAYOUT)
        row, log = iota((ROWS, 8), 0), spread(peak + jnp.log2(total), 0, (ROWS, 8))
        memory.scatter(logs.at[span, head, part], row, log, (row < group) & (iota(row.shape, 1) == 0), LAYOUT)

    outs, logs = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((spans, kv_heads, parts, group, dim), jnp.float32),
            jax.ShapeDtypeStruct((spans, kv_heads, parts, group), jnp.float32),
        ),
        scratch_types=(
            unswizzled.matrices(1, dim, jnp.bfloat16),
            unswizzled.blocks(stages, block // RECORD, dim),
            unswizzled.blocks(stages, block // RECORD, dim),
            plgpu.Barrier(num_arrivals=2 * block // piece, num_barriers=stages),
        ),
        grid=(spans, kv_heads, parts),
        grid_names=("span", "head", "part"),
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(q, cache.words.reshape(-1, 2 * strips, RECORD * 8), batch)
    shares = jnp.exp2(logs - logs.max(2, keepdims=True))  # Scaled first, an empty span's -1e30 would not cancel.
    shares /= shares.sum(2, keepdims=True)
    return (outs * shares[..., None]).sum(2).reshape(q.shape).astype(q.dtype)


@serves(plain_decode)
def tutorial(q: Array, cache: PagedCache, batch: Batch, *, step: int, **call: Any) -> Array:
    return paged_decode(q, cache, batch, **call, **STEPS[step])
