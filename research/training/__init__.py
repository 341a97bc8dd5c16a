"""Training. `loop.py` and `store.py` serve any loss, and `pretrain.py` gives them that of the next token."""

from research.training.loop import Diverged, Progress
from research.training.pretrain import pretrain
from research.training.update import Recipe

__all__ = ["Diverged", "Progress", "Recipe", "pretrain"]
