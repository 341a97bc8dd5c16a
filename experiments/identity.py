"""What makes two jobs the same: their config, the files that it names, the code and the device."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.jobs import Job, digest
from experiments.overrides import PATH_KEYS
from experiments.sources import our_sources, plugin_sources
from experiments.survey import Machine
from models import PRESETS
from models.files import Files
from pallas_kernels.errors import InputError
from research.results import provenance
from research.text import local_file

_NOT_INPUTS = ("experiment", "prompt", "weights.folder", "train.folder", "attention.capture")
_MOST_READ = 256 * 2**20  # A larger file goes by its size and the time of its last change.
_MOST_FILES = 10_000  # of one folder


@dataclass(frozen=True)
class Identity:
    config: str
    inputs: Mapping[str, str]
    """For each key that names a file, a folder, a plug-in or something on the hub, a hash of that."""
    code: Mapping[str, str]
    """Versions, and a hash of our source."""
    device: str

    @property
    def id(self) -> str:
        return digest(dataclasses.asdict(self))

    @property
    def columns(self) -> dict[str, str]:
        hashes = {"config_hash": self.config, "inputs_hash": digest(self.inputs), "code_hash": digest(self.code)}
        return {"job": self.id, "device": self.device, **hashes}

    @property
    def baseline(self) -> str:
        """A hash of the files and the code that a run with the unquantized cache depends on."""
        return digest([self.code, {key: part for key, part in self.inputs.items() if not key.startswith("cache.")}])


class Snapshot:
    """Identifies jobs by the files as they are now. It looks at each only once, so make another to see later edits."""

    def __init__(self, machine: Machine, out: Path) -> None:
        self._machine, self._out = machine, out.resolve()
        self._ours = functools.cache(lambda: _hash(our_sources()))
        self._plugin = functools.cache(lambda target: _hash(plugin_sources(target)))
        self._input = functools.cache(self._hash_input)

    def identify(self, job: Job) -> Identity:
        config = job.config
        targets = {key: text for key, text in _texts(job.substance) if key.endswith("_target_")}
        if "." in config.experiment:
            targets["experiment"] = config.experiment
        code = {**_versions(), "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""), "decodelab": self._ours()}
        plugins = {key: self._plugin(target) for key, target in targets.items()}
        return Identity(job.id, self._inputs(job) | plugins, code, self._machine.device)

    def with_new_files(self, job: Job, identity: Identity) -> Identity:
        """A job may make a file that it names, such as a calibration. Its rows then belong to that file."""
        new = {key: part for key, part in self._inputs(job).items() if key != "profile"}
        return dataclasses.replace(identity, inputs=new | dict(identity.inputs))

    def _inputs(self, job: Job) -> dict[str, str]:
        """Any text in the config counts as a file if there is one of that name, so a new key needs no line here."""
        config, texts = job.config, dict(_texts(job.substance))
        texts["model.source"] = "" if config.model.name in PRESETS else config.model.name
        if config.experiment == "calibrate":  # It writes the profile.
            del texts["profile"]
        elif config.profile == "auto":
            texts["profile"] = self._machine.profile
        found = {key: self._input(key, text) for key, text in texts.items() if text and key not in _NOT_INPUTS}
        if config.experiment == "capacity" and config.memory is None:
            found["memory"] = str(self._machine.usable)
        return {key: part for key, part in found.items() if part}

    def _hash_input(self, key: str, text: str) -> str | None:
        try:
            path = _download(text) if text.startswith("hf:/") else Path(text).expanduser()
            if path.is_file():
                return _hash_file(path)
            if path.is_dir():  # A choice such as `int8` is no folder, whatever lies in the working folder.
                named = key in PATH_KEYS or "args." in key or "/" in text
                return digest(sorted(itertools.islice(self._listing(path.resolve()), _MOST_FILES))) if named else None
            return _revision(text) if key.endswith(".source") and "/" in text else None
        except (InputError, OSError, RuntimeError, ValueError):  # The job says what is wrong with it.
            return None

    def _listing(self, top: Path) -> Iterator[tuple[str, int, int]]:
        """A folder goes by its files' names, sizes and times. Hidden ones, and our own results, do not count."""
        ours = {self._out, *(self._out / name for name in ("results.csv", "jobs", "report"))}
        ours |= {*self._out.glob("*.png"), *self._out.glob("searched*.yaml")}
        for folder, below, names in top.walk():
            for entries in (below, names):
                entries[:] = sorted(name for name in entries if not name.startswith(".") and folder / name not in ours)
            for path in filter(Path.is_file, (folder / name for name in names)):
                status = path.stat()
                yield path.relative_to(top).as_posix(), status.st_size, status.st_mtime_ns


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}.{name}".removeprefix("."))


def _hash(files: Mapping[str, Path]) -> str:
    return digest({name: _hash_file(path) for name, path in files.items() if path.is_file()})


def _hash_file(path: Path) -> str:
    status = path.stat()
    if status.st_size > _MOST_READ:
        return digest([status.st_size, status.st_mtime_ns])
    return _hash_content(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.cache
def _hash_content(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_download = functools.cache(local_file)


@functools.cache
def _revision(hub_id: str) -> str:
    return Files(hub_id).require("config.json").parent.name


@functools.cache
def _versions() -> dict[str, str]:
    known = {name: str(provenance()[f"{name}_version"]) for name in ("python", "jax", "flax")}
    return known | {"jaxlib": metadata.version("jaxlib")}
