import pytest

from pallas_kernels.errors import InputError
from pallas_kernels.gdn import GdnShape
from research.measure.gdn import state_drift, time_gdn

SHAPE = GdnShape(1, 2, 16, 16)


@pytest.mark.exhaustive
def test_a_float16_state_drifts_by_a_few_roundings():
    found = state_drift(SHAPE, 768, route="reference")
    assert [drift.tokens for drift in found] == [256, 512, 768]
    assert all(1e-4 < error < 3e-3 for drift in found for error in (drift.output_error, drift.matrix_error))


@pytest.mark.parametrize(
    ("attempt", "cause"), [(lambda: time_gdn(SHAPE, rows=0), "0 rows"), (lambda: state_drift(SHAPE, 100), "of 256")]
)
def test_impossible_workloads_are_refused(attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt()
