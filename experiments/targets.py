"""What a `_target_` names: something in the user's own code."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pallas_kernels.errors import InputError


def import_target(asked: str, target: str, kind: str = "Class") -> tuple[Any, str, str]:
    """From an installed package or else the working folder: the object or None, its module's file, and its name."""
    module_name, _, name = target.rpartition(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InputError(f"{asked} is not of the form module.{kind}; for Mine in ./ideas.py, write ideas.Mine")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # A module's own code can raise anything.
        raise InputError(f"{asked} does not import: {type(error).__name__}: {error}") from error
    return getattr(module, name, None), getattr(module, "__file__", None) or module_name, name


def find_target(group: str, target: str, base: type, args: Mapping[str, Any], value: type | None = None) -> Any:
    """Imports `GROUP._target_`: a subclass of `base` that takes these arguments, or an instance of `value`."""
    asked = f"{group}._target_={target}"
    found, where, name = import_target(asked, target)
    if value and isinstance(found, value):
        if args:
            raise InputError(f"{asked} is a {value.__name__}, which takes no {group}.args; leave them out")
        return found
    if not (isinstance(found, type) and issubclass(found, base)):
        wanted = f"subclass of {base.__module__.rpartition('.')[0]}.{base.__name__}"
        raise InputError(f"{asked}: {where} has no {wanted}{f' and no {value.__name__}' if value else ''} named {name}")
    own = inspect.isfunction(found.__init__)
    try:
        inspect.signature(found.__init__ if own else lambda self: None).bind(None, **args)
    except TypeError as error:
        raise InputError(f"{asked}: {error}; give each of its arguments as {group}.args.NAME=VALUE") from None
    return found
