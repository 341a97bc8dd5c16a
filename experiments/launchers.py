"""Calls functions through one of Hydra's launchers: here, each with a card to itself, or as Slurm jobs."""

import contextlib
import functools
import itertools
import os
import pickle
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import hydra
import jax
from filelock import FileLock, Timeout
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from experiments.console import cause_of, log
from experiments.process import environment
from pallas_kernels.errors import InputError
from research.engine.device import visible_cards

EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}
_KINDS = {"JoblibLauncher": "joblib", "LocalLauncher": "submitit_local", "SlurmLauncher": "submitit_slurm"}
_ARRAY = 1000  # the longest job array that Slurm takes by default
_POLL = 0.2  # seconds
_SILENT = "hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=."


def read_launcher(node: DictConfig) -> dict[str, Any] | None:
    """The settings in a composed `hydra.launcher`, unless it is Hydra's default."""
    name = node._target_.rpartition(".")[2]
    if name == "BasicLauncher":
        return None
    if name not in _KINDS:
        raise InputError(f"Hydra's {name} is not supported; choose hydra/launcher from {', '.join(EXTRAS)}")
    settings = cast(dict[str, Any], OmegaConf.to_container(node))
    for key, value in settings.items():
        if value == "???" or re.search(r"\$\{(?!hydra\.|[\w.]+:)", str(value)):
            raise InputError(f"hydra.launcher.{key} cannot be {value!r}; it holds for all jobs, so give it a value")
    if "n_jobs" in settings:
        try:
            settings["n_jobs"] = node.n_jobs  # resolved
        except OmegaConfBaseException:
            raise InputError(f"hydra.launcher.n_jobs cannot be {settings['n_jobs']!r}; it gives no count") from None
    if settings.get("n_jobs") == 0:
        raise InputError("hydra.launcher.n_jobs cannot be 0; leave it out for one job on each card")
    return settings


class Launcher:
    """Calls and answers pass through files in `folder`, which every node must see."""

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        self._settings, self._folder = dict(settings), folder
        self._numbers = itertools.count()
        kind = _kind(settings)
        self._cards = [] if kind == "submitit_slurm" else visible_cards()
        slots = max(len(self._cards), 1)
        # Submitit starts all that it is given at once, while joblib keeps a queue.
        self._wave = {"submitit_slurm": _ARRAY, "submitit_local": slots}.get(kind)
        if kind == "joblib" and settings["n_jobs"] < 0:
            self._settings["n_jobs"] = slots

    def map[T](self, functions: Sequence[Callable[[], T]], answered: Callable[[int, T], None]) -> None:
        """`answered` gets each function's place and value as it ends. If one raises, that is raised at the end."""
        places = {str(next(self._numbers)): place for place in range(len(functions))}
        for name, function in zip(places, functions, strict=True):
            (self._folder / f"{name}.call").write_bytes(pickle.dumps(function))
        errors: list[Exception] = []
        ended = threading.Event()

        def collect() -> None:
            last = False
            while not last:
                last = ended.wait(_POLL)
                for file in sorted((self._folder / "answers").glob("*.done")):
                    value, place = pickle.loads(file.read_bytes()), places.pop(file.stem, None)
                    file.unlink()
                    if isinstance(value, Exception):
                        errors.append(value)
                    elif place is not None:  # Slurm runs a call again after it has taken its node away.
                        answered(place, value)

        with ThreadPoolExecutor(1) as pool:
            collecting = pool.submit(collect)
            try:
                for wave in list(itertools.batched(places, self._wave or max(len(places), 1))):
                    self._launch(wave)
            finally:
                ended.set()
            collecting.result()
        if errors:
            raise errors[0]
        if places:
            raise ChildProcessError(f"the launcher lost {len(places)} jobs (see {self._folder})")

    def _launch(self, names: Sequence[str]) -> None:
        task = functools.partial(_answer, self._folder, self._cards, os.getpid(), Path.cwd())
        folder = QuotedString(str(self._folder), Quote.single).with_quotes()
        try:
            with hydra.initialize_config_dir(str(self._folder), job_name="decodelab", version_base="1.3"):
                config = hydra.compose(None, [*_SILENT, f"hydra.sweep.dir={folder}"], return_hydra_config=True)
                config.hydra.launcher = self._settings
                context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
                launcher = Plugins.instance().instantiate_launcher(context, task, config)
                for result in launcher.launch([[f"+call={name}"] for name in names], 0):
                    _ = result.return_value  # raises what the task raised
        except OSError:
            raise
        except Exception as error:  # Each back end has errors of its own.
            raise ChildProcessError(f"the launcher failed with {cause_of(error)} (see {self._folder})") from error


@contextlib.contextmanager
def launcher_in(out: Path, settings: Mapping[str, Any]) -> Iterator[Launcher]:
    """Its folder stays if the launch breaks off, since it has the logs, and Slurm's queue still needs it."""
    made = [path for path in (out, *out.absolute().parents) if not path.exists()]
    out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=".launch-", dir=out)).absolute()
    (folder / "answers").mkdir()

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # They are empty only if the command was refused.
            for path in made:
                path.rmdir()

    try:
        yield Launcher(settings, folder)
    except InputError:
        remove()
        raise
    except KeyboardInterrupt:
        if _kind(settings) == "submitit_slurm":
            log.print(f"decodelab: Slurm's jobs go on until `scancel`; they need {folder}, so delete it after them")
        else:
            remove()
        raise
    remove()


def _kind(settings: Mapping[str, Any]) -> str:
    return _KINDS[settings["_target_"].rpartition(".")[2]]


def _answer(folder: Path, cards: Sequence[str], caller: int, working: Path, config: DictConfig) -> None:
    if os.getpid() != caller:
        jax.config.update("jax_platforms", "cpu")  # Importing a plug-in may start JAX. The card is for the job.
        os.chdir(working)  # Joblib keeps its processes, which may be from a sweep in another folder.
    with _free_card(cards):
        try:
            value = pickle.loads((folder / f"{config.call}.call").read_bytes())()
        except (InputError, OSError) as error:
            value = error if isinstance(error, OSError) else InputError(str(error))
    draft = folder / "answers" / f"{config.call}.{os.getpid()}"
    draft.write_bytes(pickle.dumps(value))
    draft.replace(draft.with_suffix(".done"))


@contextlib.contextmanager
def _free_card(cards: Sequence[str]) -> Iterator[None]:
    """Waits for one that no launched job of this user holds, and shows only that to the processes started within."""
    for card in itertools.cycle(cards):
        lock = FileLock(Path(tempfile.gettempdir(), f"decodelab-{os.getuid()}-card-{card.replace('/', '-')}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            time.sleep(_POLL / len(cards))
            continue
        with held, environment("CUDA_VISIBLE_DEVICES", card):
            yield
        return
    yield
