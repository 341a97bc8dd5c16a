"""One attention call alone: its time on a workload, and its error on a real model's activations."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.accuracy import relative_error
from pallas_kernels.attention import AttentionCall, Batch, PagedCache, PageLayout, Tiles, select_attention
from pallas_kernels.attention.batch import VERIFY_WIDTH, Rows
from pallas_kernels.attention.conformance import Problem, exact_attention, shuffled_tables
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat, get_format
from pallas_kernels.formats.calibration import NOT_FOR_LATENTS
from pallas_kernels.formats.smoothing import Smoothing
from pallas_kernels.own import OwnKernel
from pallas_kernels.profile import NO_PROFILE, Profile
from research.measure import timing
from research.measure.capture import Capture
from research.measure.operation import OperationTiming, copies_for_cold_cache, repeats

_NO_GRAPH = {"xla_gpu_enable_command_buffer": ""}
_CALLS, _MOST_LAPS = 32, 16


@dataclasses.dataclass(frozen=True)
class Workload:
    """Sequences of these lengths, each attended to by its last `rows` tokens."""

    lengths: tuple[int, ...]
    rows: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    window: int | None = None
    latent: int | None = None
    """For MLA, how many of a key's first channels are its value."""

    def __post_init__(self) -> None:
        if self.rows < 1:
            raise InputError(f"attention cannot take {self.rows} query rows; give 1 to 16, or more for prefill")
        if not self.lengths or min(self.lengths) < self.rows:
            raise InputError(f"every sequence needs {self.rows} tokens or more, one per query row: {self.lengths}")
        if self.window is not None and self.window < 1:
            raise InputError(f"a window of {self.window} tokens is empty; give at least 1, or none")

    @property
    def flops(self) -> int:
        seen = (min(length - row, self.window or length) for length in self.lengths for row in range(self.rows))
        return 2 * sum(seen) * self.heads * (self.head_dim + (self.latent or self.head_dim))


@dataclasses.dataclass(frozen=True)
class AttentionTiming(OperationTiming):
    """`bytes` are the codes, scales and 16-bit tokens that a call must read.

    The error is against float64 on the stored codes: the worse of the first and last sequence, in their last 16 rows.
    """

    launch: str
    """`default` or `stream`, whichever was faster."""


@dataclasses.dataclass(frozen=True)
class LayerError:
    layer: int
    route: str
    kernel: str
    relative_error: float
    """The kernel's own: against float64 on the stored codes."""
    quantization_error: float
    """The format's own: float64 on the stored codes against float64 on the captured keys and values."""


def time_attention(
    workload: Workload,
    format: str | CacheFormat,
    page_size: int = 64,
    route: str = "auto",
    tiles: Tiles | None = None,
    seed: int = 0,
    profile: Profile = NO_PROFILE,
    streams: bool = True,
    own: OwnKernel | None = None,
) -> AttentionTiming:
    """Device time per call, rotations and merge included, on random normal data in shuffled pages.

    One compiled chain feeds each call's output to the next as its query, so that no two overlap, and takes its pools in
    turn. As in a model's step, the chain plans its work once. A latent is narrower than a query, so for MLA the time
    includes one small launch that joins it to the query's rotary channels.

    Decode and verify are timed both in XLA's CUDA graph, which spares the host, and as stream launches, in which each
    kernel's start overlaps the end of the one before.
    Without `streams` they are timed only as the engine runs them, in a graph.

    A calibrated format's time includes the maps of the queries and of the result.
    """
    format = get_format(format)
    if format.layers:
        raise InputError(f"one call has one layer's codecs, and {format.name} has several; give one of `by_layer`")
    if format.calibration and workload.latent:
        raise InputError(NOT_FOR_LATENTS)
    layout = PageLayout(format.in_layer(), workload.kv_heads, workload.head_dim, page_size, workload.latent)
    attend = select_attention(route, layout, workload.heads, tiles, profile, own)
    attend = attend.calibrated(layout, workload.heads, len(workload.lengths), workload.rows)
    problem = _random_problem(workload, layout, seed)
    moved = sum(layout.bytes_read(length, workload.rows, workload.window) for length in workload.lengths)
    on_gpu = jax.default_backend() == "gpu"
    copies = copies_for_cold_cache(moved + problem.q.nbytes) if on_gpu else 1
    caches = [problem.cache] + [jax.tree.map(jnp.copy, problem.cache) for _ in range(copies - 1)]
    calls, laps, launches = copies, 1, {"default": {}}
    if attend.route != "reference" and workload.rows <= VERIFY_WIDTH:
        calls, laps = repeats(moved, copies, _CALLS, _MOST_LAPS)
        launches |= {"stream": _NO_GRAPH} if streams else {}

    shape = workload.heads, workload.kv_heads, workload.head_dim
    maps = format.calibration and Smoothing.neutral(*shape, format.calibration.diagonal)

    def chain(q: Rows, caches: list[PagedCache], batch: Batch, maps: Smoothing | None) -> tuple[Array, Array]:
        def call(q: Array, number: int) -> Array:
            q = q if maps is None else maps.apply(q, q.dtype)
            out = attend(q, caches[number % copies], batch, scale=problem.scale, window=problem.window)
            out = out if maps is None else lax.optimization_barrier(maps.undo(out))  # It stays a launch of its own.
            return jnp.concatenate([out, q[..., layout.latent :]], axis=-1) if layout.latent else out

        first = call(q, calls - 1)
        return first, lax.fori_loop(0, laps, lambda _, q: functools.reduce(call, range(calls), q), first)

    start = time.perf_counter()
    lowered = jax.jit(chain).lower(problem.q, caches, problem.batch, maps)
    runs = {
        launch: functools.partial(lowered.compile(options), problem.q, caches, problem.batch, maps)
        for launch, options in launches.items()
    }
    compile_s = time.perf_counter() - start
    timings = {launch: timing.seconds_per_run(run) for launch, run in runs.items()}
    launch = min(timings, key=timings.__getitem__)
    return AttentionTiming.of(
        timings[launch],
        1 + laps * calls,
        route=attend.route,
        kernel=attend.kernel(
            AttentionCall(layout, workload.heads, workload.rows, workload.window), len(workload.lengths)
        ),
        launch=launch,
        compile_s=compile_s,
        bytes=moved,
        flops=workload.flops,
        relative_error=_sampled_error(problem, runs[launch]()[0][..., : layout.value_dim]),
    )


def _sampled_error(problem: Problem, out: Float[Array, "spans rows heads dim"]) -> float:
    skipped = max(out.shape[1] - VERIFY_WIDTH, 0)
    batch = problem.batch._replace(starts=problem.batch.starts + skipped, rows=problem.batch.rows - skipped)
    last = dataclasses.replace(problem, q=problem.q[:, skipped:], batch=batch)
    return max(relative_error(np.asarray(out)[span, skipped:], last.expected(span)) for span in {0, len(out) - 1})


def _random_problem(workload: Workload, layout: PageLayout, seed: int) -> Problem:
    lengths, rng = np.array(workload.lengths, np.int32), np.random.default_rng(seed)
    q = rng.standard_normal((len(lengths), workload.rows, workload.heads, workload.head_dim)).astype(jnp.bfloat16)
    pages = int((-(-lengths // layout.page_size)).sum())
    cache = PagedCache.random(layout, pages, jax.random.key(seed), len(lengths), workload.rows)
    tables = shuffled_tables(workload.lengths, layout.page_size, seed)
    batch = Batch(*map(jnp.asarray, (tables, lengths - workload.rows, np.full_like(lengths, workload.rows))))
    batch = batch._replace(slots=jnp.arange(len(lengths))) if cache.kept else batch
    return Problem(jnp.asarray(q), cache, batch, workload.head_dim**-0.5, workload.window)


def replay_error(
    capture: Capture,
    format: str | CacheFormat,
    page_size: int = 64,
    route: str = "auto",
    tiles: Tiles | None = None,
    own: OwnKernel | None = None,
) -> list[LayerError]:
    """Appends each captured layer's keys and values to a pool, and attends to them with its queries."""
    if (format := get_format(format)).layers or format.calibration:
        raise InputError(f"{format.name} needs the whole model, and a capture has a part; use experiment=sensitivity")
    _, tokens, kv_heads, dim = capture.keys.shape
    layout = PageLayout(format, kv_heads, dim, page_size, capture.latent)
    _, rows, heads, _ = capture.queries.shape
    attend = select_attention(route, layout, heads, tiles, own=own)
    errors, name = [], attend.kernel(AttentionCall(layout, heads, rows), spans=1)
    for layer, q, keys, values in zip(capture.layers, capture.queries, capture.keys, capture.values, strict=True):
        queries, stored_keys, apart = (jnp.asarray(x[None]) for x in (q, keys, values))
        apart = None if layout.latent else apart
        problem = Problem.poisoned(layout, queries, stored_keys, apart, lengths=(tokens,), scale=capture.scale)
        stored, captured = (
            problem.expected(0),
            exact_attention(q, keys.swapaxes(0, 1), values.swapaxes(0, 1), scale=capture.scale),
        )
        kernel_error = relative_error(np.asarray(problem.run(attend))[0], stored)
        errors.append(LayerError(layer, attend.route, name, kernel_error, relative_error(stored, captured)))
    return errors
