"""experiment=train"""

from collections.abc import Callable
from pathlib import Path

from experiments.config import Config
from experiments.console import log, progress_bar
from pallas_kernels.errors import InputError
from research.results import Row
from research.text import read_text
from research.training import Diverged, Progress, Recipe, pretrain


def run(config: Config) -> list[Row]:
    """Pretrain a small model on a text, and save it for `model.source`. The same command again resumes."""
    if config.model.dtype not in (None, "float32"):
        raise InputError(f"training runs in float32, not model.dtype={config.model.dtype}; leave it unset")
    if config.route not in ("auto", "reference"):
        raise InputError(f"route={config.route} has no gradients; train with route=reference")
    asked, data, text = config.train, config.data, read_text(config.data.path)
    recipe, folder = Recipe(asked.steps, asked.learning_rate), asked.folder or str(Path(config.out) / "model")
    row = {
        "route": "reference",
        "kernel": "cacheless",
        "dtype": "float32",
        **{"data": text.name, "data_sha256": text.sha256, "window": data.window, "windows": data.windows},
        **{"batch": config.batch, "steps": recipe.steps, "learning_rate": recipe.learning_rate, "folder": folder},
    }
    try:
        with progress_bar("training steps", recipe.steps) as advance:
            end = pretrain(
                *(config.model.name, text, folder, recipe),
                batch=config.batch,
                window=data.window,
                held_out_windows=data.windows,
                save_every=asked.save_every,
                seed=config.seed,
                memory=config.memory,
                report=lambda progress: _show(progress, recipe.steps, folder, advance),
            )
    except Diverged as error:
        return [row | {"status": "error", "error": str(error)}]
    tokens = (end.step - end.resumed_step) * config.batch * data.window
    measured = {
        "train_loss": end.loss,
        "held_out_loss": end.held_out_loss,
        "tokens_per_s": tokens / end.seconds if tokens else None,
    }
    return [row | {"weights_origin": "trained", "resumed_step": end.resumed_step} | measured]


def _show(progress: Progress, steps: int, folder: str, advance: Callable[[int], None]) -> None:
    begins = progress.step == progress.resumed_step
    advance(progress.step if begins else 1)
    if progress.held_out_loss is not None:
        event = f"resumed from {folder}" if begins else f"saved, loss {progress.loss:.3f}"
        log.print(f"step {progress.step}/{steps}: {event}, held-out loss {progress.held_out_loss:.3f}")
