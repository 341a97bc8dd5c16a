"""Which code produced a row."""

import json
import platform
import subprocess
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

from research.results.file import Row

_ROOT = Path(__file__).parents[2]


@cache
def provenance() -> Row:
    return {
        "commit": _commit(),
        "decodelab_version": _version(),
        "jax_version": metadata.version("jax"),
        "flax_version": metadata.version("flax"),
        "python_version": platform.python_version(),
    }


def _version() -> str:
    try:
        return metadata.version("decodelab")
    except metadata.PackageNotFoundError:  # run from a source tree
        return tomllib.loads((_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]


def _commit() -> str:
    """The checkout's commit, with `-dirty` if it has edits; that of an install from a git URL; or `unknown`."""
    if not (_ROOT / ".git").exists():  # git would look further up, and find the project that we are installed in
        return _installed_commit()
    try:
        commit = _git("rev-parse", "--short=12", "HEAD")
        return f"{commit}-dirty" if _git("status", "--porcelain", "--untracked-files=no") else commit
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _installed_commit() -> str:
    try:
        origin = json.loads(metadata.distribution("decodelab").read_text("direct_url.json") or "{}")
        return origin["vcs_info"]["commit_id"][:12]
    except (metadata.PackageNotFoundError, KeyError):
        return "unknown"


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, check=True).stdout.strip()
