"""The source files behind a job: ours, and those of the user's plug-ins. Nothing is imported to find them."""

import ast
import importlib.util
import site
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("experiments", "models", "pallas_kernels", "research")
_INSTALLED = [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]


def our_sources() -> dict[str, Path]:
    """By name, with the shipped profiles. Tables and plots are left out, since they measure nothing."""
    paths = [path for name in _PACKAGES for kind in ("*.py", "*.json") for path in (_ROOT / name).rglob(kind)]
    files = {path.relative_to(_ROOT).as_posix(): path for path in paths}
    return {name: path for name, path in files.items() if not name.startswith("research/results/")}


def plugin_sources(target: str) -> dict[str, Path]:
    """By name: the module or the whole package of `module.name`, and likewise all that it imports, libraries aside."""
    first = target.partition(".")[0]
    files: dict[str, Path] = {}
    waiting, seen = [first], {*_PACKAGES, *sys.stdlib_module_names}
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        for place in _places(module):
            installed = any(place.resolve().is_relative_to(folder) for folder in _INSTALLED)
            if installed and module != first:
                continue
            for path in place.rglob("*.py") if place.is_dir() else [place]:
                files[path.relative_to(place.parent).as_posix()] = path
                waiting += _imports(path)
    return files


def _places(module: str) -> list[Path]:
    """A module's file, or a package's folders: as `import_target` would find them."""
    try:
        spec = importlib.util.find_spec(module) or PathFinder.find_spec(module, [str(Path.cwd())])
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or [spec.origin] if place]


def _imports(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # The job that imports it says so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
