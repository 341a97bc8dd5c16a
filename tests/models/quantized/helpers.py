"""Comparisons of decoders."""

from pathlib import Path

import jax
import numpy as np

from models.trained import weights_of

GOLDEN = Path(__file__).parents[2] / "golden"


def bits(module):
    """Equal only for equal names, formats, types and bytes."""
    return {
        name: (jax.tree.structure(weight), [(x.dtype, np.asarray(x).tobytes()) for x in jax.tree.leaves(weight)])
        for name, weight in weights_of(module).items()
    }


def held_bytes(*modules):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(modules))
