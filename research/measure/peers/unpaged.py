"""What PyTorch offers alone: cuDNN's attention on a contiguous cache, and the ceiling on bandwidth."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from research.measure.peers.cases import DECODE, HEAD_DIM, HEADS, KV_HEADS, PREFILL, Case, Result
from research.measure.peers.timing import attention_reference, measure, measure_prefill, randn


def sdpa_cases() -> Iterator[Case]:
    for name, lengths in DECODE.items():
        if len(set(lengths)) == 1:  # a contiguous cache has one length
            yield Case("sdpa cudnn", f"decode {name}", partial(_decode, len(lengths), lengths[0]))
    for tokens in PREFILL:
        yield Case("sdpa cudnn", f"prefill {tokens}", partial(measure_prefill, _attend_causal, tokens))


def copy_cases() -> Iterator[Case]:
    yield Case("torch neg", "read and write 1 GiB", _copy)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _attend_causal(*qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in qkv)
    return _attend(q, k, v, causal=True)[0].transpose(0, 1)


def _decode(batch: int, context: int) -> Result:
    q, (k, v) = randn(batch, 1, HEADS, HEAD_DIM), randn(2, batch, KV_HEADS, context, HEAD_DIM)
    sequences = zip(q, k.transpose(1, 2), v.transpose(1, 2), strict=True)
    expected = torch.cat([attention_reference(*sequence) for sequence in sequences])
    return measure(_attend, (q.view(batch, HEADS, 1, HEAD_DIM), k, v), expected, 2 * k.nbytes)


def _copy() -> Result:
    x = randn(1 << 29)
    return measure(torch.neg, (x,), -x[:1024].float(), 2 * x.nbytes, view=lambda out: out[:1024])
