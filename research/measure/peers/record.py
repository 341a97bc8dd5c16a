"""The peers' CSV file: one row per case, with the versions that ran it."""

import csv
from importlib import metadata
from pathlib import Path

RESULT = ["peer", "case", "us_per_call", "tb_per_s", "relative_error", "status", "error"]
PACKAGES = {
    "torch_version": "torch",
    "flashinfer_version": "flashinfer-python",
    "cudnn_version": "nvidia-cudnn-cu13",
    "fla_version": "fla-core",
}
COLUMNS = ["group", *RESULT, "device", *PACKAGES]


def record(path: Path, row: dict[str, object]) -> None:
    """Append the row to the file, and print it."""
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row | {column: _version(package) for column, package in PACKAGES.items()})
    print(*(row[column] for column in RESULT if column in row), sep=" | ", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
