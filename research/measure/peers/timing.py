"""GPU time per call, back to back and with a cold L2, of a PyTorch function whose output was checked first."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from research.measure.peers.cases import HEAD_DIM, HEADS, KV_HEADS, Result

DEVICE = "cuda"
ROTATE_BYTES = 400e6  # eight times the H100's L2


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Shaped[Tensor, "..."]:
    return torch.randn(*shape, device=DEVICE, dtype=torch.bfloat16).to(dtype)


def attention_reference(
    q: Float[Tensor, "rows heads dim"], k: Float[Tensor, "tokens kv_heads dim"], v: Float[Tensor, "tokens kv_heads dim"]
) -> Float[Tensor, "rows heads dim"]:
    """Float32 causal attention of the last `rows` tokens."""
    n, t = len(q), len(k)
    logits = torch.einsum("nhgd,thd->hgnt", q.float().view(n, KV_HEADS, -1, HEAD_DIM), k.float()) * HEAD_DIM**-0.5
    logits.masked_fill_(torch.ones(n, t, dtype=torch.bool, device=DEVICE).triu(t - n + 1), -math.inf)
    return torch.einsum("hgnt,thd->nhgd", logits.softmax(-1), v.float()).reshape(n, HEADS, HEAD_DIM)


def measure(
    fn: Callable[..., Tensor],
    args: Sequence[Tensor],
    expected: Tensor,
    nbytes: int,
    view: Callable[[Tensor], Tensor] = lambda out: out,
    least_calls: int = 8,
) -> Result:
    """Compare `view(fn(*args))` with `expected`, then time `fn` over rotating copies of `args`."""
    error = ((view(fn(*args)).float().reshape(expected.shape) - expected).norm() / expected.norm()).item()
    us = _graph_us([partial(fn, *copy) for copy in _copies(nbytes, args)], least_calls)
    return Result(round(us, 2), round(nbytes / us / 1e6, 3), float(f"{error:.1e}"))


def measure_prefill(attend: Callable[[Tensor, Tensor, Tensor], Tensor], tokens: int) -> Result:
    """Causal attention over one prompt, on `[tokens, heads, dim]` arrays. Its last 128 rows are checked."""
    q, (k, v) = randn(tokens, HEADS, HEAD_DIM), randn(2, tokens, KV_HEADS, HEAD_DIM)
    expected = attention_reference(q[-128:], k, v)
    return measure(attend, (q, k, v), expected, q.nbytes + 2 * k.nbytes, view=lambda out: out[-128:], least_calls=2)


def _copies(nbytes: int, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The tensors, then enough clones of them that each has left L2 before it is used again."""
    return [tensors] + [[t.clone() for t in tensors] for _ in range(max(1, math.ceil(ROTATE_BYTES / nbytes)))]


def _graph_us(calls: list[Callable[[], Tensor]], least_calls: int) -> float:
    """Median microseconds per call, over replays of one CUDA graph that makes all calls in turn."""
    calls = calls * math.ceil(least_calls / len(calls))
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]  # kept alive, so that each call writes to its own memory
    events = [torch.cuda.Event(enable_timing=True) for _ in range(24)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del outputs
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events[2:])) * 1e3 / len(calls)
