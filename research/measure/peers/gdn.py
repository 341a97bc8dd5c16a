"""flash-linear-attention's Gated DeltaNet, with a float32 state.

Its kernels normalize the queries and keys. The convolution, the gates and the output norm, which ours include, are not
timed.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from research.measure.peers.cases import Case, Result
from research.measure.peers.timing import measure, randn

KEY_HEADS, VALUE_HEADS, DIM = 16, 48, 128
_CHECKED_TOKENS = 512


def gdn_cases() -> Iterator[Case]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    for batch in (1, 16):
        yield Case("fla fused_recurrent", f"step {batch}x1", partial(_run, fused_recurrent_gated_delta_rule, batch, 1))
    yield Case("fla chunk", "prefill 1x8192", partial(_run, chunk_gated_delta_rule, 1, 8192))


def _run(kernel: Callable[..., tuple[Tensor, Tensor]], batch: int, tokens: int) -> Result:
    (q, k), v = randn(2, batch, tokens, KEY_HEADS, DIM), randn(batch, tokens, VALUE_HEADS, DIM)
    log_decay = F.logsigmoid(randn(batch, tokens, VALUE_HEADS, dtype=torch.float32) + 4)
    beta, state = randn(batch, tokens, VALUE_HEADS).sigmoid(), randn(batch, VALUE_HEADS, DIM, DIM, dtype=torch.float32)

    def call(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The final state is returned too, so that each call of the timed graph writes it to memory of its own."""
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return kernel(q, k, v, g=log_decay, beta=beta, initial_state=state, **options)

    args = (q, k, v, log_decay, beta, state)
    expected = _recurrence(*(x[:, :_CHECKED_TOKENS].float() for x in args[:5]), state=state)
    nbytes = sum(x.nbytes for x in (*args, v, state))
    return measure(call, args, expected, nbytes, view=lambda both: both[0][:, :_CHECKED_TOKENS])


def _recurrence(
    *rows: Tensor, state: Float[Tensor, "batch heads key_dim value_dim"]
) -> Float[Tensor, "batch tokens heads value_dim"]:
    q, k = (F.normalize(x, dim=-1).repeat_interleave(VALUE_HEADS // KEY_HEADS, 2)[..., None] for x in rows[:2])
    (v, log_decay, beta), out = rows[2:], []
    for t in range(q.shape[1]):
        state = state * log_decay[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - (k[:, t] * state).sum(-2))
        state = state + k[:, t] * update[:, :, None]
        out.append((q[:, t] * state).sum(-2) * DIM**-0.5)
    return torch.stack(out, 1)
