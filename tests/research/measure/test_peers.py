"""What of the peer benchmarks runs without PyTorch or a GPU."""

import csv
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from research.measure.peers.bundle import merge

ROOT = Path(__file__).parents[3]


def test_a_group_that_crashes_becomes_a_row_and_jax_starts_no_backend(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(7)")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "JAX_PLATFORMS": "one_that_cannot_start"}
    command = [sys.executable, "-m", "research.measure.peers", "sdpa", "--csv", "peers.csv"]
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 1
    [row] = csv.DictReader((tmp_path / "peers.csv").read_text().splitlines())
    assert (row["group"], row["status"]) == ("sdpa", "error")
    assert row["error"].startswith("exit code 7")


def test_the_bundle_leaves_out_kernels_that_are_never_called(tmp_path):
    kept = ["flashinfer/decode.py", "flashinfer/data/csrc/xqa/mha.cu", "flashinfer/data/include/page.cuh"]
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        for name in [*kept, "flashinfer/data/csrc/moe/gemm.cu", "flashinfer/generated/kernel.cubin"]:
            wheel.writestr(name, name)
    merge([tmp_path / "a.whl"], tmp_path / "peers.tar.xz")
    with tarfile.open(tmp_path / "peers.tar.xz") as bundle:
        assert [bundle.extractfile(member).read().decode() for member in bundle] == kept
