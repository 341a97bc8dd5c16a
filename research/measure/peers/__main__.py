"""Time other libraries' kernels on a Hopper GPU, and append the results to a CSV file.

Each group runs in a process of its own. A case that fails becomes a row that says why.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from research.measure.peers.cases import FLASHINFER_GROUPS, NEEDS, TORCH_GROUPS
from research.measure.peers.record import record


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m research.measure.peers", description=__doc__)
    groups = ["compile", *TORCH_GROUPS, *FLASHINFER_GROUPS]
    parser.add_argument("groups", nargs="+", choices=groups, help="'compile' builds FlashInfer's modules in parallel")
    parser.add_argument("--csv", type=Path, default=Path("peers.csv"), help="the file to append to")
    parser.add_argument("--only", default="", help="a regular expression to search for in '<peer> <case>'")
    parser.add_argument("--timeout", type=int, default=300, help="seconds allowed to each group")
    args = parser.parse_args()
    try:
        re.compile(args.only)
    except re.error as error:
        parser.exit(2, f"--only {args.only!r} is not a regular expression: {error}\n")
    needed = ["torch", *sorted({NEEDS[group] for group in args.groups if group in NEEDS})]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        parser.exit(2, f"these peers need {' and '.join(missing)} on the import path: see docs/experiments.md\n")
    args.csv.parent.mkdir(parents=True, exist_ok=True)

    def start(group: str, *prefix: str) -> subprocess.Popen[bytes]:
        worker = [sys.executable, "-m", "research.measure.peers.worker", group, str(args.csv), args.only]
        return subprocess.Popen(  # JAX must leave the card's memory to the peers
            [*prefix, "timeout", str(args.timeout), *worker], env=os.environ | {"JAX_PLATFORMS": "cpu"}
        )

    compiler = start("compile", "nice") if "compile" in args.groups else None
    failed = False
    for group in (group for group in (*TORCH_GROUPS, *FLASHINFER_GROUPS) if group in args.groups):
        if compiler and group in FLASHINFER_GROUPS:  # the other groups run meanwhile
            compiler.wait()
        if code := start(group).wait():
            record(args.csv, {"group": group, "status": "error", "error": f"exit code {code} (124 is a timeout)"})
            failed = True
    return int(bool(compiler and compiler.wait()) or failed)


if __name__ == "__main__":
    sys.exit(main())
