"""Puts a kernel of one's own through cases: on the GPU, or else lowered for CUDA and run on the CPU."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import routes
from pallas_kernels.accuracy import relative_error
from pallas_kernels.errors import InputError
from pallas_kernels.formats.faults import explained
from pallas_kernels.mosaic.inline import interpreted
from pallas_kernels.own import OwnKernel

_SERVES = "if it is not meant for such calls, say so with @serves"


class Measure(NamedTuple):
    what: str
    got: Any
    wanted: np.ndarray
    advice: str
    """The likeliest cause of a difference."""
    nan_advice: str


class Setup(NamedTuple):
    function: Callable[..., Any]
    operands: tuple
    static: Mapping[str, Any]
    """Keywords that are no arrays. Trials that agree in these and in their shapes compile once."""
    measures: Callable[[Any], Iterable[Measure]]
    """From the function's result."""


class Trial(NamedTuple):
    """Each adds one difficulty to those before it, so the first that fails points at the cause."""

    name: str
    call: object
    setup: Callable[[], Setup]


def run_trials(kernel: OwnKernel, trials: Iterable[Trial], tolerance: float, detect_races: bool) -> Iterator[str]:
    """A line for each trial, and one for those that the kernel does not serve. The first fault is an `InputError`."""
    served, others = [], []
    for trial in trials:
        with explained(f"the `serves` of {kernel.name} fails", f"it gets one {type(trial.call).__name__}"):
            (served if kernel.serves(trial.call) else others).append(trial)
    if not served:
        raise InputError(
            f"{kernel.name} serves none of the check's calls; give check_kernel the shape that it is written for"
        )
    for trial in served:
        yield f"{trial.name}: {_outcome(f'in {trial.name!r}, {kernel.name}', trial.setup(), tolerance, detect_races)}"
    if others:
        yield f"left to the built-in kernel: {'; '.join(trial.name for trial in others)}"


def _outcome(subject: str, setup: Setup, tolerance: float, detect_races: bool) -> str:
    function = jax.jit(setup.function, static_argnames=tuple(setup.static))
    with explained(f"{subject} cannot be traced", f"it runs under jit, so lengths are not Python numbers; {_SERVES}"):
        traced = function.trace(*setup.operands, **setup.static)
    with explained(f"{subject} does not lower for CUDA", f"check layouts, alignment and shared memory; {_SERVES}"):
        mosaic = "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    interprets = mosaic and routes.card() is None
    if interprets and jax.__version_info__ < (0, 12):
        return "lowers; not run, since the interpreter needs jax 0.12"
    where = "in the interpreter" if interprets else f"on the {jax.default_backend().upper()}"
    advice = "look for an index out of bounds, or a missing barrier or commit_smem" if mosaic else _SERVES
    running = _interpreter(detect_races) if interprets else contextlib.nullcontext()
    with explained(f"{subject} fails {where}", advice), running:
        result = jax.block_until_ready(function(*setup.operands, **setup.static))
    worst = max(_error(subject, measure, tolerance) for measure in setup.measures(result))
    return f"lowers; relative error {worst:.1e} {where}"


def _error(subject: str, measure: Measure, tolerance: float) -> float:
    what, got, wanted, advice, nan_advice = measure
    got = np.asarray(got).astype(np.float64)
    if not np.isfinite(got).all():
        raise InputError(f"{subject} gives NaN or infinity in {what}; {nan_advice}")
    if not wanted.any():
        if got.any():
            raise InputError(f"{subject} gives up to {abs(got).max():.2g} in {what}, where zeros belong; {advice}")
        return 0.0
    if not (error := relative_error(got, wanted)) < tolerance:
        raise InputError(f"{subject} is off by {error:.2g} in {what}, and {tolerance:g} is allowed; {advice}")
    return error


@contextlib.contextmanager
def _interpreter(detect_races: bool) -> Iterator[None]:
    """With a stand-in for `plgpu.mma`, for which it has no rule. A fault leaves state that would fail the next run."""
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state

    def mma(acc: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return acc + jnp.dot(a, b, preferred_element_type=acc.dtype)

    try:
        with interpreted(detect_races), mock.patch.object(plgpu, "mma", mma):
            yield
    except Exception:
        reset_gpu_interpret_mode_state()
        raise
