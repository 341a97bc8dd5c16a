"""The typed config of one job. Its defaults are in conf/, and docs/experiments.md describes every key."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from experiments.kernels import KernelChoice
from experiments.targets import find_target
from models import PRESETS
from models.model import weights_origin
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, Codec, get_format
from pallas_kernels.formats.builtin import NAMED
from pallas_kernels.formats.compose import composed, paired
from pallas_kernels.formats.file import FormatFile, is_format_file
from pallas_kernels.matmul import PackedTiles
from research.engine.device import card_budget
from research.engine.sampling import require_seed

MIXED = tuple(1024 << i for i in range(7) for _ in range(2))
_MOST_SEQUENCES = 65_536
WORKLOADS = ("chat", "document", "filled")
DRAFTING = ("speculation", "generate", "prefill", "concurrency", "capacity", "train")
"""The experiments that take a drafter."""
WEIGHTLESS = ("attention", "gdn", "moe")
"""The experiments that time one operation, on which `weights` has no bearing."""


@dataclass
class ModelChoice:
    preset: str
    source: str | None
    dtype: str | None
    state_dtype: str

    @property
    def name(self) -> str:
        """What is loaded: a hub id, a folder, or a preset that has no checkpoint."""
        name = self.preset if self.source is None else self.source
        return (PRESETS[name].source or name) if name in PRESETS else name

    @property
    def weights_origin(self) -> str:
        return weights_origin(self.name)


@dataclass
class WeightsChoice:
    name: str
    """`none` or a weight format."""
    folder: str | None


@dataclass
class CalibrationChoice:
    text: str | None = None
    file: str | None = None
    tokens: int | None = None
    positions: int | None = None
    diagonal: bool | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass
class CacheChoice:
    name: str
    page_size: int
    key: str | None
    value: str | None
    _target_: str | None
    args: dict[str, Any]
    sink: int | None = None
    recent: int | None = None
    layers: Any = None  # a mapping of layers to formats
    calibrated: bool | None = None
    calibration: CalibrationChoice = field(default_factory=CalibrationChoice)

    @property
    def format(self) -> CacheFormat:
        base, file = self._base(), self.file()
        return composed(base, file.layers, file.sink, file.recent, file.calibration)

    def file(self) -> FormatFile:
        """The same as a file. Only a format that quantizes is calibrated."""
        base = self._base()
        if base.calibration and self.calibrated is False:
            raise InputError(
                f"{base.name} is always calibrated; for less, give cache=rot4 cache.sink=4 cache.recent=32"
            )
        wanted = base.calibration or (self.calibrated and composed(base, self.layers).quantizes)
        calibration = self.calibration.given() if wanted else None
        return FormatFile(None if self._target_ else base.name, self.layers, self.sink, self.recent, calibration)

    def spelled_out(self) -> "CacheChoice":
        """If `name` is a file, with its content in place of the keys that are not set."""
        if not is_format_file(self.name):
            return self
        file = FormatFile.read(self.name)
        if file.format is not None or self._target_ is None:
            get_format(self.name)  # It refuses a bad file by its name.
        stored = {"layers": file.layers, "sink": file.sink, "recent": file.recent}
        stored["calibrated"] = None if file.calibration is None else True
        unset = {name: value for name, value in stored.items() if getattr(self, name) is None}
        calibration = CalibrationChoice(**(file.calibration or {}) | self.calibration.given())
        return replace(self, name=file.format or "custom", calibration=calibration, **unset)

    def _base(self) -> CacheFormat:
        """The key codec of one format and the value codec of another make the format `first+second`."""
        rest = self.name if self._target_ is None else self._own_format(self._target_)
        return paired(get_format(self.key or rest), get_format(self.value or rest))

    def _own_format(self, target: str) -> CacheFormat:
        found = find_target("cache", target, Codec, self.args, CacheFormat)
        if isinstance(found, CacheFormat):
            return found
        try:
            return get_format(found(**{k: tuple(v) if isinstance(v, list) else v for k, v in self.args.items()}))
        except InputError:
            raise
        except Exception as error:  # A class's own code can raise anything.
            raise InputError(f"cache._target_={target} cannot be made: {type(error).__name__}: {error}") from error


@dataclass
class SpecChoice:
    name: str
    """`none`, a built-in drafter, or `custom` for that of `_target_`."""
    source: str | None
    draft_len: Any  # 1 to 15, `auto`, a list of those, or None
    _target_: str | None
    args: dict[str, Any]

    @property
    def lengths(self) -> list[Any]:
        return self.draft_len if isinstance(self.draft_len, list) else [self.draft_len]


@dataclass
class DataChoice:
    path: str | None
    field: str | None
    window: int
    windows: Any  # a count or `all`
    spread: bool

    def count(self) -> int | None:
        """None for all the windows that the text has."""
        if self.windows == "all":
            return None
        if type(self.windows) is not int or self.windows < 1:
            raise InputError(f"data.windows cannot be {self.windows!r}; give a whole number of at least 1, or all")
        return self.windows


@dataclass
class NeedlesChoice:
    depths: Any  # a percentage or a list of them
    grid: bool
    trials: int

    def placings(self) -> list[tuple[float, ...]]:
        """For each document of one length, the depths of its codes."""
        depths = self.depths if isinstance(self.depths, list) else [self.depths]
        numbers = depths and all(type(depth) in (int, float) and 0 <= depth <= 100 for depth in depths)
        if not numbers or 0 < max(depths) < 1:  # The second are shares, not percentages.
            raise InputError(f"needles.depths cannot be {self.depths!r}; give percentages from 0 to 100: [33,66,90]")
        depths = sorted(set(depths))
        return [(depth,) for depth in depths] if self.grid else [tuple(depths)]


@dataclass
class SensitivityChoice:
    codecs: Any  # a format's name or a list of them
    exact: bool | None

    def formats(self) -> dict[str, CacheFormat]:
        names = self.codecs if isinstance(self.codecs, list) else [self.codecs]
        formats = [get_format(str(name)) for name in names if name is not None]
        if odd := next((one for one in formats if one.name not in NAMED or not one.only_codecs), None):
            raise InputError(
                f"sensitivity.codecs cannot have {odd.name}; "
                "give the names of formats without 16-bit tokens or a calibration: [int8,rot4]"
            )
        return {format.name: format for format in formats}


@dataclass
class SearchChoice:
    budget: int | None


@dataclass
class AttentionChoice:
    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    rows: int
    window: int | None
    capture: str | None
    replay: str | None


@dataclass
class MatmulChoice:
    inputs: int | None
    outputs: int | None
    tiles: int | None
    splits: int | None
    teams: int | None
    depth: int | None
    ahead: int | None

    @property
    def packed_tiles(self) -> PackedTiles:
        return PackedTiles(self.tiles, self.splits, self.teams, self.depth, self.ahead)


@dataclass
class SpeculationChoice:
    workloads: Any  # a name or a list of them
    runs: int
    breakdown: bool
    acceptance: list[float] | None

    def names(self) -> list[str]:
        """The workloads that are asked for: none if the choice is left open."""
        return [] if self.workloads is None else _some_of("speculation.workloads", self.workloads, WORKLOADS)

    def check(self) -> None:
        self.names()
        if self.runs < 1:
            raise InputError(f"speculation.runs cannot be {self.runs}; give at least 1")
        shares = self.acceptance
        if shares is not None and not (shares and all(isinstance(x, float) and 0 <= x <= 1 for x in shares)):
            raise InputError(f"speculation.acceptance cannot be {shares}; give a share from 0 to 1 for each position")


@dataclass
class TrainChoice:
    steps: int
    learning_rate: float
    save_every: int
    prompts: int
    folder: str | None


@dataclass
class CalibrateChoice:
    operations: Any  # a name or a list of them
    candidates: int

    def names(self) -> list[str]:
        return _some_of("calibrate.operations", self.operations, ("attention", "gdn", "matmul"))


@dataclass
class SweepChoice:
    isolate: bool
    timeout: float | None
    launcher: dict[str, Any] | None = None
    """What `hydra/launcher` and `hydra.launcher.*` choose."""


@dataclass
class Config:
    experiment: str
    args: dict[str, Any]
    out: str
    sweep: SweepChoice
    trace: bool
    seed: int
    route: str
    profile: str
    memory: str | None
    max_tokens: int | None
    max_requests: int | None
    chunk: int | None
    closing_call: bool
    steps_per_dispatch: int
    model: ModelChoice
    weights: WeightsChoice
    cache: CacheChoice
    kernel: KernelChoice
    spec: SpecChoice
    data: DataChoice
    needles: NeedlesChoice
    sensitivity: SensitivityChoice
    search: SearchChoice
    context: int
    batch: int
    lengths: Any  # a list of lengths, `BATCHxCONTEXT` or `mixed`; OmegaConf has no unions with lists
    attention: AttentionChoice
    matmul: MatmulChoice
    prompt: Any  # text or a list of token ids
    chat: bool
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    prompts: str | None
    speculation: SpeculationChoice
    train: TrainChoice
    calibrate: CalibrateChoice

    def check(self) -> None:
        """Refuses counts that no experiment can use."""
        least = {
            "context": (self.context, 1),
            "batch": (self.batch, 1),
            "max_new_tokens": (self.max_new_tokens, 1),
            "calibrate.candidates": (self.calibrate.candidates, 1),
            "data.window": (self.data.window, 2),
            "needles.trials": (self.needles.trials, 1),
        }
        for key, (value, minimum) in least.items():
            if value < minimum:
                raise InputError(f"{key} cannot be {value}; give at least {minimum}")
        self.data.count()
        require_seed(self.seed)
        self.sequence_lengths()
        if self.memory is not None:
            card_budget(self.memory)

    def sequence_lengths(self) -> tuple[int, ...]:
        """The tokens that each sequence holds when speed is measured."""
        given = f"{self.batch}x{self.context}" if self.lengths is None else self.lengths
        if given == "mixed":
            return MIXED
        if isinstance(given, str) and (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", given)):
            if int(match[1]) > _MOST_SEQUENCES:
                raise InputError(f"a batch cannot have {int(match[1]):,} sequences; give at most {_MOST_SEQUENCES:,}")
            return (int(match[2]),) * int(match[1])
        if isinstance(given, list) and given and all(type(length) is int and length > 0 for length in given):
            return tuple(given)
        raise InputError(f"lengths cannot be {given!r}; give a list ([1024,4096]), BATCHxCONTEXT (16x8192) or mixed")


def _some_of(key: str, given: Any, choices: tuple[str, ...]) -> list[str]:
    names = given if isinstance(given, list) else [given]
    if not names or any(name not in choices for name in names):
        raise InputError(f"{key} cannot be {given!r}; choose from {', '.join(choices)}")
    return list(dict.fromkeys(names))


def doubling(first: int, last: int) -> list[int]:
    """`first`, twice that and so on, ending with `last`."""
    return [*(first << i for i in range(last.bit_length()) if first << i < last), last]


def describe_lengths(lengths: tuple[int, ...]) -> dict[str, object]:
    if len(set(lengths)) == 1:
        name = f"{len(lengths)}x{lengths[0]}"
    elif max(lengths) - min(lengths) == 1:
        name = f"{len(lengths)}x{min(lengths)}-{max(lengths)}"
    else:
        name = "mixed" if lengths == MIXED else " ".join(map(str, lengths))
    return {"lengths": name, "batch": len(lengths), "context": max(lengths)}
