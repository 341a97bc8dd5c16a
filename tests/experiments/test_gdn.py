import pytest

from research.measure import roofline


def test_a_row_names_its_kernel_counts_its_bytes_and_checks_its_output(decodelab, monkeypatch):
    monkeypatch.setattr(roofline, "copy_bandwidth", lambda: 1e12)  # Measuring the ceilings takes seconds.
    monkeypatch.setattr(roofline, "matmul_rate", lambda: 1e15)
    outcome = decodelab(
        "experiment=gdn", "model=tiny_hybrid", "batch=2", "attention.rows=3", "model.state_dtype=float16"
    )
    [row] = outcome.rows.to_dict("records")
    assert (row["status"], row["kernel"], row["workload"], row["state_dtype"]) == ("ok", "xla_gdn", "2x3", "float16")
    assert row["bytes"] == 2 * (3 * 2 * (512 + 256 + 2 + 2 + 256) + 2 * 2 * 2 * 128 * 128)
    assert row["tb_per_s"] == pytest.approx(row["bytes"] / row["us_per_call"] / 1e6)
    assert row["roofline_fraction"] == pytest.approx(row["tb_per_s"])
    assert 0 < row["relative_error"] < 3e-3


def test_a_model_without_gdn_is_refused(decodelab):
    outcome = decodelab("experiment=gdn")
    assert outcome.status and "has no GDN layer" in outcome.stderr
