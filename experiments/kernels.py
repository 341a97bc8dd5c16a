"""The `kernel.*` keys: the built-in attention kernel's tiles, and kernels of the user's own."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from experiments.targets import import_target
from pallas_kernels.attention import Tiles
from pallas_kernels.errors import InputError
from pallas_kernels.own import OPERATIONS, OwnKernel, OwnKernels

_WITHOUT_ENGINE = ("calibrate", "capacity", "moe", "quantize", "train")


@dataclass
class OwnChoice:
    _target_: str | None
    args: dict[str, Any]

    @property
    def label(self) -> str:
        arguments = ",".join(f"{name}={value}" for name, value in self.args.items())
        return f"{self._target_}({arguments})".removesuffix("()")

    def load(self, operation: str) -> OwnKernel | None:
        """`args` are a function's further keywords, or those that make an instance of a class."""
        if self._target_ is None:
            return None
        asked = f"kernel.{operation}._target_={self._target_}"
        found, where, name = import_target(asked, self._target_, "function")
        if not callable(found):
            raise InputError(f"{asked}: {where} has no function or class named {name}")
        args = {key: tuple(value) if isinstance(value, list) else value for key, value in self.args.items()}
        try:
            function: Any = found(**args) if isinstance(found, type) else found
        except Exception as error:  # A class's own code can raise anything.
            raise InputError(f"{asked} cannot be made: {type(error).__name__}: {error}") from error
        return OwnKernel(operation, functools.partial(found, **args) if function is found else function)


@dataclass
class KernelChoice:
    block: int | None
    stages: int | None
    warpgroups: int | None
    ctas: int | None
    split: bool
    copy: str | None
    attention: OwnChoice
    gdn: OwnChoice
    matmul: OwnChoice

    @property
    def tiles(self) -> Tiles:
        return Tiles(**self._sizes)

    @property
    def own(self) -> OwnKernels:
        return OwnKernels(**{operation: choice.load(operation) for operation, choice in self._choices.items()})

    @property
    def columns(self) -> dict[str, Any]:
        """What was asked for. `kernel` and its like say what ran."""
        asked = [choice.label for choice in self._choices.values() if choice._target_ is not None]
        return self._sizes | ({"own_kernels": " ".join(asked)} if asked else {})

    def variants(self, experiment: str) -> list["KernelChoice"]:
        """An experiment that times one operation also times its built-in kernel, first."""
        used = (experiment,) if experiment in OPERATIONS else () if experiment in _WITHOUT_ENGINE else OPERATIONS
        for operation, kernel in self.own._asdict().items():
            if kernel and operation not in used:
                raise InputError(f"experiment={experiment} does not run kernel.{operation}._target_; leave it out")
        built_in = {operation: OwnChoice(None, {}) for operation in OPERATIONS}
        given = {operation: choice for operation, choice in self._choices.items() if choice._target_ is not None}
        choices = [built_in, built_in | given] if given and experiment in OPERATIONS else [built_in | given]
        return [dataclasses.replace(self, **choice) for choice in choices]

    @property
    def _sizes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in OPERATIONS}

    @property
    def _choices(self) -> dict[str, OwnChoice]:
        return {operation: getattr(self, operation) for operation in OPERATIONS}


def check_arguments(kernels: list[KernelChoice]) -> None:
    """Refuses `args` that no point of a sweep has a use for."""
    for operation in OPERATIONS:
        choices = [getattr(kernel, operation) for kernel in kernels]
        if any(choice.args for choice in choices) and all(choice._target_ is None for choice in choices):
            raise InputError(f"kernel.{operation}.args would have no effect; it needs kernel.{operation}._target_")
