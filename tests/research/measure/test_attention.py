import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research.measure.attention import Workload, replay_error, time_attention
from research.measure.capture import Capture
from research.measure.operation import copies_for_cold_cache

H100_L2_BYTES = 50 * 2**20


@pytest.mark.parametrize("bytes_per_call", [2**20, 8e6, 140e6, 2e9])
def test_far_more_than_l2_is_read_between_uses_of_a_pool(bytes_per_call):
    assert (copies_for_cold_cache(bytes_per_call) - 1) * bytes_per_call > 4 * H100_L2_BYTES


@pytest.mark.exhaustive
def test_a_timing_counts_only_the_tokens_in_the_window(quick_compiles):
    workload = Workload((40, 300), rows=2, heads=4, kv_heads=2, head_dim=64, window=100)
    result = time_attention(workload, "rot4", page_size=16)
    assert result.bytes == (40 + 101) * 2 * 68
    assert result.flops == 4 * (40 + 39 + 100 + 100) * 4 * 64
    assert result.tb_per_s == pytest.approx(result.bytes / result.us_per_call / 1e6)
    assert 0 < result.relative_error < 5e-3


def test_replay_separates_the_kernels_error_from_the_formats():
    rng = np.random.default_rng(0)
    q, keys, values = (rng.standard_normal((2, n, 2, 64)).astype(jnp.bfloat16) for n in (16, 90, 90))
    capture = Capture(q, keys, values, 0.125, (0, 7), "random")
    exact, coarse = replay_error(capture, "bf16"), replay_error(capture, "int4")
    assert [layer.layer for layer in coarse] == [0, 7]
    assert all(layer.relative_error < 5e-3 for layer in exact + coarse)
    assert all(layer.quantization_error < 1e-12 for layer in exact)
    assert all(layer.quantization_error > 0.05 for layer in coarse)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": ()}, "every sequence"),
        ({"lengths": (3,), "rows": 4}, "4 tokens"),
        ({"lengths": (99,), "rows": 0}, "1 to 16"),
    ],
)
def test_impossible_workloads_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Workload(**arguments)
