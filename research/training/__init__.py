"""Training. `loop.py` and `store.py` serve any loss, `pretrain.py` gives them a model's and `distil.py` a drafter's."""

from research.training.continuations import Continuations
from research.training.distil import distil
from research.training.loop import Diverged, Progress
from research.training.pretrain import pretrain
from research.training.update import Recipe

__all__ = ["Continuations", "Diverged", "Progress", "Recipe", "distil", "pretrain"]
