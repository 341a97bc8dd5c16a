"""FlashInfer's two paged kernels, `fa2` and `xqa`, on decode and verify, and its FlashAttention-3 on prefill."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import flashinfer
import torch
from flashinfer.jit.attention import modules
from flashinfer.jit.xqa import gen_xqa_module
from torch import Tensor

from research.measure.peers.cases import (
    DECODE,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    PREFILL,
    VERIFY_CONTEXT,
    VERIFY_ROWS,
    Case,
    Result,
)
from research.measure.peers.timing import DEVICE, attention_reference, measure, measure_prefill, randn

BF16 = torch.bfloat16
KV_TYPES = {"bf16": BF16, "fp8": torch.float8_e4m3fn}
PAGE_SIZES = (16, 64)
XQA_VERIFY_PAGE = 64  # XQA compiles a module for each page size and number of rows
_PLAIN = (HEAD_DIM, HEAD_DIM, 0, False, False, False)  # head sizes; no RoPE, window, soft cap or fp16 sums

type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_int32 = partial(torch.tensor, dtype=torch.int32, device=DEVICE)


def paged_cases(kernel: str) -> Iterator[Case]:
    for (type_name, dtype), page, layout in itertools.product(KV_TYPES.items(), PAGE_SIZES, ("NHD", "HND")):
        shapes = [(f"decode {name}", lengths, 1) for name, lengths in DECODE.items()]
        if kernel == "fa2" or page == XQA_VERIFY_PAGE:
            shapes += [(f"verify{rows} 1x{VERIFY_CONTEXT}", [VERIFY_CONTEXT], rows) for rows in VERIFY_ROWS]
        for name, lengths, rows in shapes:
            run = partial(_run, kernel, lengths, rows, dtype, page, layout)
            yield Case(
                f"{kernel} {type_name} page{page} {layout}", name, run, partial(_module, kernel, dtype, page, rows)
            )


def fa3_cases() -> Iterator[Case]:
    attend = partial(flashinfer.single_prefill_with_kv_cache, causal=True, backend="fa3")
    module = partial(modules.gen_single_prefill_module, "fa3", BF16, BF16, BF16, *_PLAIN)
    for tokens in PREFILL:
        yield Case("fa3 bf16", f"prefill {tokens}", partial(measure_prefill, attend, tokens), module)


def compile_modules(cases: Iterable[Case]) -> int:
    """Build, all at once, the modules that FlashInfer would otherwise build one after another. Returns their count."""
    specs = {spec.name: spec for spec in (case.module() for case in cases if case.module)}
    with ThreadPoolExecutor(max(len(specs), 1)) as pool:
        list(pool.map(lambda spec: spec.is_aot or spec.build(need_lock=True), specs.values()))
    return len(specs)


def _module(kernel: str, dtype: torch.dtype, page: int, rows: int) -> Any:
    if kernel == "fa2":
        return modules._gen_batch_prefill_primary_module("fa2", BF16, dtype, BF16, torch.int32, *_PLAIN)
    return gen_xqa_module(BF16, dtype, page, HEAD_DIM, HEADS // KV_HEADS, False, BF16, rows)


def _run(kernel: str, lengths: list[int], rows: int, dtype: torch.dtype, page: int, layout: str) -> Result:
    counts = [length // page for length in lengths]
    ids = torch.randperm(sum(counts), device=DEVICE, dtype=torch.int32)  # pages are scattered over the pool
    q, (k, v) = randn(len(lengths) * rows, HEADS, HEAD_DIM), randn(2, len(ids), page, KV_HEADS, HEAD_DIM, dtype=dtype)

    def gather(pool: Tensor, pages: Tensor) -> Tensor:
        return pool.view(torch.uint8)[pages].view(dtype).flatten(0, 1)

    sequences = zip(q.split(rows), ids.split(counts), strict=True)
    expected = torch.cat([attention_reference(qi, gather(k, pages), gather(v, pages)) for qi, pages in sequences])
    if layout == "HND":
        k, v = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE)
    if kernel == "fa2":
        attend = _fa2(workspace, ids, counts, rows, dtype, page, layout)
    else:
        attend = _xqa(workspace, ids, counts, rows, lengths, layout)
    return measure(attend, (q, k, v), expected, k.nbytes + v.nbytes)


def _fa2(
    workspace: Tensor, ids: Tensor, counts: list[int], rows: int, dtype: torch.dtype, page: int, layout: str
) -> Attend:
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, layout, use_tensor_cores=True, backend="fa2")
    starts, last_page = _int32([0, *itertools.accumulate(counts)]), _int32([page] * len(counts))
    wrapper.plan(
        starts,
        ids,
        last_page,
        HEADS,
        KV_HEADS,
        HEAD_DIM,
        page,
        q_data_type=BF16,
        kv_data_type=dtype,
        q_len_per_req=rows,
    )
    return lambda q, k, v: wrapper.run(q, (k, v))


def _xqa(workspace: Tensor, ids: Tensor, counts: list[int], rows: int, lengths: list[int], layout: str) -> Attend:
    table, seq_lens = torch.nn.utils.rnn.pad_sequence(ids.split(counts), batch_first=True), _int32(lengths)
    mask = _int32([[[(2 << i) - 1] for i in range(rows)]] * len(counts)).view(torch.uint16) if rows > 1 else None
    return lambda q, k, v: flashinfer.decode.xqa_batch_decode_with_kv_cache(
        q,
        (k, v),
        workspace,
        table,
        seq_lens,
        max(lengths),
        HEAD_DIM**-0.5,
        kv_layout=layout,
        q_len_per_req=rows,
        mask=mask,
    )
