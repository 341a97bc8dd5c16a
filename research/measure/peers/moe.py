"""PyTorch's grouped matmul on one projection of 256 experts, of which each token chooses 8 uniformly.

It is given the rows already sorted by expert. That grouping, which ours includes, is not timed.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from research.measure.peers.cases import Case, Result
from research.measure.peers.timing import DEVICE, measure, randn

EXPERTS, TOP, HIDDEN, WIDTH = 256, 8, 2048, 512
_CHECKED_ROWS = 128


def moe_cases() -> Iterator[Case]:
    for tokens in (1, 16, 2048):
        yield Case("torch grouped_mm", f"projection {tokens}", partial(_run, tokens))


def _run(tokens: int) -> Result:
    owners = torch.rand(tokens, EXPERTS, device=DEVICE).topk(TOP).indices.flatten().sort().values
    counts = owners.bincount(minlength=EXPERTS)
    ends, x, matrices = counts.cumsum(0).int(), randn(len(owners), HIDDEN), randn(EXPERTS, WIDTH, HIDDEN)

    def call(x: Tensor, matrices: Tensor) -> Tensor:
        return torch._grouped_mm(x, matrices.mT, offs=ends)

    checked = slice(None, None, max(len(owners) // _CHECKED_ROWS, 1))
    expected = torch.einsum("ri,roi->ro", x[checked].float(), matrices[owners[checked]].float())
    nbytes = int(counts.count_nonzero()) * matrices[0].nbytes
    return measure(call, (x, matrices), expected, nbytes, view=lambda out: out[checked])
