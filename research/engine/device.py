"""The device's memory, found without starting JAX, and the settings that JAX reads only as it starts."""

import functools
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import jax
from jax._src.xla_bridge import backends_are_initialized

from pallas_kernels.errors import InputError

MIB, GIB = 2**20, 2**30
_UNITS = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 2**10,
    "mib": MIB,
    "gib": GIB,
    "tib": 2**40,
}
_SLACK = 32 * MIB  # JAX is told a rounded fraction of a card whose size is known only in MiB.
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Budget:
    name: str
    usable: int
    """The bytes that JAX may allocate."""
    gpu: bool


def parse_size(name: str, size: str | int) -> int:
    """The bytes in a size such as `24GiB`, or in a number of bytes."""
    match = re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", f"{size} b" if type(size) is int else str(size).strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise InputError(f"{name} cannot be {size!r}; give a size in MiB, GiB, MB or GB, such as 24GiB")
    return round(float(match[1]) * _UNITS[match[2]])


def card_budget(size: str | int) -> Budget:
    """For a card of this size, whether or not there is one."""
    total = parse_size("memory", size)
    return Budget(f"memory={size}", total - _reserve(total), gpu=True)


def claim_device() -> Budget:
    """The budget of the device that JAX runs on, or will. If it is not too late, JAX is given all of a free card."""
    if not backends_are_initialized():
        if not _may_use_gpu():
            return _host_budget()
        if budget := _claim_card():
            return budget
    device = jax.devices()[0]
    if device.platform == "cpu":
        return _host_budget()
    limit = (device.memory_stats() or {}).get("bytes_limit")
    claimed = _claim_card() if _claim_card.cache_info().currsize else None
    if claimed and claimed.usable and (not limit or claimed.usable <= limit + _SLACK):
        return claimed  # What fitted before the weights were read still fits, and in every job of a sweep.
    if not limit:  # Some of JAX's allocators keep no account, and take what the card has.
        limit = card[1] - _reserve(card[1]) if (card := _query_card()) else _host_budget().usable
    return Budget(f"JAX's share of the {device.device_kind}", limit, gpu=True)


def visible_cards() -> list[str]:
    """Each as `CUDA_VISIBLE_DEVICES` names it."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return (_nvidia_smi("--query-gpu=uuid") or "").split()
    return [card for card in dict.fromkeys(map(str.strip, listed.split(","))) if card and not card.startswith("-")]


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been told otherwise or it is read-only."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "decodelab" / "jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # The second is for a user without a home.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))


def _reserve(total: int) -> int:
    """What is left outside JAX's allocator, for the driver, the CUDA context, libraries and compiled programs."""
    return min(5 * GIB // 2, total // 8)


@functools.cache
def _claim_card() -> Budget | None:
    if (card := _query_card()) is None:
        return None
    name, total, used, free = card
    visible, usable = used + free, max(total - used - _reserve(total), 0)  # The driver hides the rest from CUDA.
    if variable := next((variable for variable in _FRACTION_VARIABLES if os.environ.get(variable)), None):
        try:
            share = int(float(os.environ[variable]) * visible)
        except (ValueError, OverflowError):
            raise InputError(f"{variable} cannot be {os.environ[variable]!r}; give a fraction, or unset it") from None
        return Budget(f"the {name} at {variable}={os.environ[variable]}", min(share, free), gpu=True)
    if usable:
        os.environ[_FRACTION_VARIABLES[1]] = f"{usable / visible:.4f}"
    others = f", of which other processes hold {used / GIB:.1f} GiB," if used >= GIB else ""
    return Budget(f"the {name}{others}", usable, gpu=True)


def _may_use_gpu() -> bool:
    platforms = jax.config.values["jax_platforms"]
    return not (platforms or "").startswith("cpu") and bool(metadata.entry_points(group="jax_plugins"))


def _query_card() -> tuple[str, int, int, int] | None:
    """The name and the total, used and free bytes of the first card that CUDA will see."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    answer = _nvidia_smi(f"--id={first or -1}", "--query-gpu=name,memory.total,memory.used,memory.free")
    name, *sizes = (answer or "").split(",")
    try:
        total, used, free = (int(size) * MIB for size in sizes)
    except ValueError:
        return None
    return name, total, used, free


def _nvidia_smi(*options: str) -> str | None:
    command = ["nvidia-smi", *options, "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def _host_budget() -> Budget:
    known = hasattr(os, "sysconf")  # Windows has none, and nothing is refused there.
    return Budget("this computer", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 2**60, False)
