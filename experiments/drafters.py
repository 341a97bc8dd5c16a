"""From `spec.*` to what the engine takes: a built-in drafter's name, or an instance of the user's class."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

from experiments.config import SpecChoice
from models.drafters import Drafter
from pallas_kernels.errors import InputError


def drafter_options(spec: SpecChoice) -> dict[str, Any]:
    """For `Engine.load` and `plan_memory`."""
    drafter = spec.name if spec._target_ is None else drafter_class(spec)(**spec.args)
    return {"spec": drafter, "draft_len": spec.draft_len, "spec_source": spec.source}


def drafter_class(spec: SpecChoice) -> type[Drafter]:
    """Imports `spec._target_`, from an installed package or else the working folder, and checks its arguments."""
    asked = f"spec._target_={spec._target_}"
    module_name, _, name = str(spec._target_).rpartition(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InputError(f"{asked} is not of the form module.Class; for Mine in ./drafts.py, write drafts.Mine")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # A module's own code can raise anything.
        raise InputError(f"{asked} does not import: {type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, Drafter)):
        where = getattr(module, "__file__", None) or module_name
        raise InputError(f"{asked}: {where} has no subclass of models.drafters.Drafter named {name}")
    own = found.__init__ is not Drafter.__init__
    try:
        inspect.signature(found.__init__ if own else lambda self: None).bind(None, **spec.args)
    except TypeError as error:
        raise InputError(f"{asked}: {error}; give each of its arguments as spec.args.NAME=VALUE") from None
    return found
