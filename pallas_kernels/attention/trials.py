"""The cases that an attention kernel of one's own must pass."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import routes
from pallas_kernels.attention.cache import PageLayout
from pallas_kernels.attention.conformance import KERNEL_TOLERANCE, Problem
from pallas_kernels.attention.select import Attention, AttentionCall
from pallas_kernels.formats import CacheFormat, Codec, get_format
from pallas_kernels.own import OwnKernel
from pallas_kernels.trials import Measure, Setup, Trial

TOLERANCE = KERNEL_TOLERANCE
_UNWRITTEN = (
    "slots past a sequence's end may hold NaN, so mask the values as well as the scores, and the table's entries there"
    " may point anywhere"
)


class _Case(NamedTuple):
    advice: str
    lengths: tuple[int, ...]
    width: int = 1
    window: int | None = None
    causal: bool = True
    scale: float = 1.0
    """Over the usual one."""


def trials(
    kernel: OwnKernel,
    *,
    cache: str | Codec | CacheFormat = "bf16",
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 128,
    page_size: int = 64,
    latent: int | None = None,
) -> list[Trial]:
    layout = PageLayout(get_format(cache), kv_heads, head_dim, page_size, latent)
    attention = Attention("reference", own=kernel)
    attention.check(layout, heads)
    return [
        Trial(
            name,
            AttentionCall(layout, heads, case.width, case.window, case.causal),
            functools.partial(_setup, attention, layout, heads, case),
        )
        for name, case in _cases(max(4 * page_size, 256)).items()
    ]


def _cases(whole: int) -> dict[str, _Case]:
    """`whole` tokens fill their pages, and any likely block."""
    ragged = whole - 59, 1, 65
    decode = {
        "decode": _Case(
            "a row sees positions 0 to `starts`, its own included, in the pages that its table names, and query head h "
            "reads KV head h // (heads / kv_heads)",
            (whole,),
        ),
        "decode, ragged lengths": _Case("each span has its own length, and may end within a page", ragged),
        "decode, an empty span": _Case("a span with `rows` of 0 reads no page and gives zeros", (ragged[0], 0, 65)),
        "decode, large scores": _Case("use `scale`, and subtract the largest score before exp", ragged, scale=64.0),
    }
    if routes.card():  # Too slow for the interpreter.
        decode["decode, long"] = _Case("check the reuse of buffers, and the merge of a split", (20_011, 4096, 3))
    return decode | {
        "decode, a window": _Case("a row sees `window` keys, its own included", ragged, window=40),
        "verify": _Case("row i sees positions 0 to `starts + i`, and rows from `rows` on give zeros", ragged, 4),
        "verify, not causal": _Case("a row also sees its span's later live rows", ragged, 4, causal=False),
        "prefill": _Case("a span may have more than 16 rows, of which `rows` are live", ragged, 128),
    }


def _setup(attention: Attention, layout: PageLayout, heads: int, case: _Case) -> Setup:
    rng, spans, dim = np.random.default_rng(0), len(case.lengths), layout.head_dim
    q, keys, values = (
        jnp.asarray(rng.standard_normal((spans, rows, count, dim), np.float32).astype(jnp.bfloat16))
        for rows, count in ((case.width, heads), *[(max(case.lengths), layout.kv_heads)] * 2)
    )
    options = {"scale": case.scale * dim**-0.5, "window": case.window, "causal": case.causal}
    problem = Problem.poisoned(layout, q, keys, None if layout.latent else values, case.lengths, **options)

    def measures(out: Array) -> Iterator[Measure]:
        for span, (got, length) in enumerate(zip(np.asarray(out), case.lengths, strict=True)):
            nan_advice = _UNWRITTEN if length >= case.width and case.scale == 1 else case.advice
            yield Measure(f"the span of {length} tokens", got, problem.expected(span), case.advice, nan_advice)

    return Setup(attention, (q, problem.cache, problem.batch), options, measures)
