"""A user's working folder, with a config folder and an experiment of their own that can fail in each way."""

import sys

EXPERIMENT = """\
# @package _global_
experiment: lab_probe.run
args:
  act: work
"""
MODULE = """\
import os
import signal
import time
from pathlib import Path

from lab_constants import SCALE


def run(config, act, note=None):
    with Path("ran.txt").open("a") as file:
        print(config.seed, os.getpid(), file=file)
    if act == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if act == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if config.seed == 3:
        print("decodelab: a warning of seed 3")
    if act == "write" and not Path(note).exists():
        Path(note).write_text("made")
    if Path(f"fail{config.seed}").exists():
        raise RuntimeError("told to fail")
    while Path(f"hold{config.seed}").exists():
        time.sleep(0.02)
    return [{"part": part, "ms_per_part": SCALE * config.seed} for part in "ab"]
"""
PROBE = "--config-dir", "my_conf", "experiment=probe"


def set_up(folder, monkeypatch):
    (folder / "my_conf" / "experiment").mkdir(parents=True)
    (folder / "my_conf" / "experiment" / "probe.yaml").write_text(EXPERIMENT)
    (folder / "lab_probe.py").write_text(MODULE)
    (folder / "lab_constants.py").write_text("SCALE = 1.5\n")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    for name in ("lab_probe", "lab_constants"):
        sys.modules.pop(name, None)


def ran(folder):
    """The seed and the process of each job that has begun."""
    lines = (folder / "ran.txt").read_text().splitlines() if (folder / "ran.txt").exists() else []
    return [tuple(map(int, line.split())) for line in lines]
