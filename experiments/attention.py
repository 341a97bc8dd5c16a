"""experiment=attention"""

import dataclasses
from pathlib import Path

from experiments.config import Config, ModelChoice, describe_lengths
from experiments.engines import load_engine
from models import load_config
from pallas_kernels.errors import InputError
from pallas_kernels.formats import CacheFormat
from pallas_kernels.routes import resolve_route
from research.engine.profiles import find_profile
from research.measure.attention import AttentionTiming, Workload, replay_error, time_attention
from research.measure.capture import Capture, capture
from research.measure.timing import Timing
from research.results import Row
from research.text import cut_windows, read_text


def run(config: Config) -> list[Row]:
    """Time of one layer's attention, or its error on a model's activations (attention.capture, attention.replay)."""
    save_to, replay = config.attention.capture, config.attention.replay
    if save_to is not None and replay is not None:
        raise InputError("give attention.capture to write a file or attention.replay to read one, not both")
    if save_to is not None:
        return _replay(config, _capture(config, save_to), save_to)
    if replay is not None:
        return _replay(config, Capture.load(replay), replay)
    return [{**time_kernel(config), "weights_origin": "random"}]


def time_kernel(config: Config) -> Row:
    """On random data. Where layers have different codecs, it is the mean call over them."""
    work, cache, profile = workload(config), config.cache, find_profile(config.profile, config.route)
    tiles, own = config.kernel.tiles, config.kernel.own.attention
    formats = layer_formats(config)
    timed = {
        format: time_attention(work, format, cache.page_size, config.route, tiles, config.seed, profile, own=own)
        for format in dict.fromkeys(formats)
    }
    timing = _mean([timed[format] for format in formats])
    shape = {name: getattr(work, name) for name in ("rows", "heads", "kv_heads", "head_dim")}
    shape |= ({"latent": work.latent} if work.latent else {}) | {"sliding_window": work.window}
    # Formats are compared within a route. Where a profile takes another, `kernel` says so.
    ran = {"profile": profile.name, "route": resolve_route(config.route)}
    return {**describe_lengths(work.lengths), **shape, **dataclasses.asdict(timing), **ran}


def layer_formats(config: Config) -> list[CacheFormat]:
    """Each attention layer's, with the calibration that stands around it."""
    format, model = config.cache.format, load_config(config.model.name)
    formats = format.by_layer(len(model.layers), list(model.attending)).values()
    return [dataclasses.replace(one, calibration=format.calibration) for one in formats]


def _mean(timings: list[AttentionTiming]) -> AttentionTiming:
    if len(distinct := list(dict.fromkeys(timings))) == 1:
        return timings[0]
    total = Timing(sum(one.us_per_call for one in timings) / 1e6, sum(one.us_spread for one in timings) / 1e6)
    names = {name: " ".join(sorted({getattr(one, name) for one in distinct})) for name in ("route", "kernel", "launch")}
    return AttentionTiming.of(
        total,
        len(timings),
        bytes=sum(one.bytes for one in timings) // len(timings),
        flops=timings[0].flops,
        compile_s=sum(one.compile_s for one in distinct),
        relative_error=max(one.relative_error for one in distinct),
        **names,
    )


def workload(config: Config) -> Workload:
    """In the shape of the model's last attention layer but for what `attention.*` sets."""
    mixers = list(load_config(config.model.name).attending.values())
    if not mixers:
        raise InputError(f"{config.model.name} has no attention layer to time")
    mixer, asked, lengths = mixers[-1], config.attention, config.sequence_lengths()
    shape = {
        name: getattr(mixer, name) if getattr(asked, name) is None else getattr(asked, name)
        for name in ("heads", "kv_heads", "head_dim", "window")
    }
    if mixer.latent:
        if shape["head_dim"] <= mixer.latent:
            raise InputError(
                f"attention.head_dim cannot be {asked.head_dim}; the keys of {config.model.name} are a latent of "
                f"{mixer.latent} and rotary channels, so give more than {mixer.latent}"
            )
        shape["latent"] = mixer.latent
    return Workload(lengths, rows=asked.rows, **shape)


def _capture(config: Config, path: str) -> Capture:
    if Path(path).expanduser().exists():
        Capture.load(path)  # only an earlier capture may be replaced
    text = read_text(config.data.path, config.data.field)
    engine = load_engine(config)
    [ids] = cut_windows(engine.tokenizer.encode(text.content), config.data.window, 1)
    captured = capture(engine.model, ids)
    captured.save(path)
    return captured


def _replay(config: Config, captured: Capture, path: str) -> list[Row]:
    model = ModelChoice(captured.model, source=None, dtype=None, state_dtype=config.model.state_dtype)
    about = {
        "model": model.name,
        "weights_origin": model.weights_origin,
        "data": path,
        "window": captured.keys.shape[1],
    }
    cache, kernel = config.cache, config.kernel
    layers = replay_error(captured, cache.format, cache.page_size, config.route, kernel.tiles, kernel.own.attention)
    return [about | dataclasses.asdict(layer) for layer in layers]
