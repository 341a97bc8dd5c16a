"""Pack FlashInfer and fla-core for a GPU host without network (x86-64, Python 3.12), as FOLDER/peers.tar.xz.

The wheels are merged into one importable tree, with no file changed. Most of FlashInfer's wheel is generated source
of kernels that the benchmarks never call, and that is left out. Needs pip.
"""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

PINS = ["flashinfer-python==0.7.8", "apache-tvm-ffi==0.1.16", "fla-core==0.6.2"]
TARGET = [
    "--python-version=3.12",
    "--implementation=cp",
    "--platform=manylinux_2_28_x86_64",
    "--platform=manylinux_2_27_x86_64",
]
CSRC = "flashinfer/data/csrc/"
MTIME = 1_700_000_000  # fixed, so that unpacking again does not make compiled modules look stale


def keep(name: str, size: int) -> bool:
    if name.endswith(("/", ".dist-info/RECORD")):
        return False
    if name.startswith(CSRC):  # the shared top-level sources, and XQA
        rest = name.removeprefix(CSRC)
        return rest.startswith("xqa/") or ("/" not in rest and size < 200_000)
    if name.startswith("flashinfer/") and not name.startswith("flashinfer/data/"):
        return not name.endswith((".cu", ".cuh", ".cpp", ".ptx", ".cubin"))
    return True


def merge(wheels: Iterable[Path], out: Path) -> None:
    with tarfile.open(out, "w:xz", preset=3) as tar:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                for item in archive.infolist():
                    if keep(item.filename, item.file_size):
                        info = tarfile.TarInfo(item.filename)
                        info.size, info.mtime = item.file_size, MTIME
                        tar.addfile(info, io.BytesIO(archive.read(item)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m research.measure.peers.bundle", description=__doc__)
    parser.add_argument("folder", type=Path)
    out = parser.parse_args().folder / "peers.tar.xz"
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, *TARGET, "-d", downloads, *PINS], check=True)
        merge(sorted(Path(downloads).glob("*.whl")), out)
    print(f"{out}: {out.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
