"""The code of docs/own-kernels.md, and kernels made from the references."""

import re
import runpy
import sys
from pathlib import Path

from pallas_kernels.gdn import reference as gdn_reference
from pallas_kernels.matmul import reference as matmul_reference
from pallas_kernels.own import serves

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLE = DOCS / "examples" / "paged_decode.py"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / "own-kernels.md").read_text(encoding="utf-8"), re.DOTALL)


def save_kernels(folder, monkeypatch):
    """The page's two files, to be imported from this folder during this test only."""
    for name, source in (("mine", blocks("python")[0]), (EXAMPLE.stem, EXAMPLE.read_text(encoding="utf-8"))):
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
        monkeypatch.setitem(sys.modules, name, None)  # Undoing this forgets the module.
        del sys.modules[name]


def edited(source, name, *changes):
    """What `source` calls `name`, with each `old, new` replaced."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    exec(source, names := {})
    return names[name]


def gathered(*changes):
    return edited(blocks("python")[0], "gathered", *changes)


def example(name):
    return runpy.run_path(str(EXAMPLE))[name]


@serves(lambda call: not call.prefill)
def recurrent(params, inputs, state, batch, *, shape, gain=1.0):
    out, state = gdn_reference.run(shape, params, inputs, state, batch)
    return out * gain, state


@serves(lambda call: call.weights == "none")
def product(x, weight, *, gain=1.0, **around):
    return matmul_reference.project(x * gain, weight, **around)
