"""A step as one compiled program, which XLA launches as a CUDA graph."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Compiler options that leave XLA's products to cuBLAS. Timing other kernels would be most of a compilation."""
_programs = 0


def programs_compiled() -> int:
    """In this process. Each makes XLA drop the CUDA graphs of all others, which are recorded again as they next run."""
    return _programs


class Program:
    """`step(weights, state, batch)`, with the state donated and the batch's arrays sent in one transfer."""

    def __init__(self, step: Callable[[Any, Any, Any], Any]) -> None:
        unpacking = functools.partial(_unpack_and_step, step)
        self._compiled = jax.jit(unpacking, static_argnums=2, donate_argnums=1, compiler_options=UNTUNED)

    def __call__(self, weights: Any, state: Any, batch: Any) -> Any:
        return self._compiled(weights, state, *_packed(batch))

    def trace(self, weights: Any, state: Any, batch: Any) -> jax.stages.Traced:
        return self._compiled.trace(weights, state, *_packed(batch))


def _packed(batch: Any) -> tuple[tuple, Int32[np.ndarray, " words"]]:
    """What unpacks the arrays, and their words after one zero."""
    leaves, structure = jax.tree.flatten(batch)
    words = [x.view(np.int32) if x.itemsize == 4 else x.astype(np.int32) for x in leaves]
    # A structure's hash leaves out its static fields. Without the shape, a call would search every draft length.
    form = batch.shape, structure, tuple((x.shape, x.dtype) for x in leaves)
    return form, np.concatenate([np.zeros(1, np.int32), *words], axis=None)


def _unpack_and_step(step: Callable, weights: Any, state: Any, form: tuple, words: Int32[Array, " words"]) -> Any:
    global _programs
    _programs += 1
    _, structure, types = form
    edges, leaves = itertools.accumulate((math.prod(shape) for shape, _ in types), initial=1), []
    for (first, end), (shape, dtype) in zip(itertools.pairwise(edges), types, strict=True):
        # Adding the zero makes a copy. XLA would hand a kernel a plain slice in place, and so out of alignment.
        x = (words[first:end] + words[0]).reshape(shape)
        leaves.append(lax.bitcast_convert_type(x, dtype) if dtype.itemsize == 4 else x.astype(dtype))
    return step(weights, state, jax.tree.unflatten(structure, leaves))
