"""Names beside the points of a plot, clear of each other."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

_SIZE = 8  # of the font, in points
_GAP = 6
_FARTHEST = 12  # lines of text between a point and its name


def name_points(ax: Axes, names: Sequence[str], points: Float[np.ndarray, "names 2"], inches: float) -> None:
    """Each name takes the nearest free place, with a line to its point. The axes are square, and their limits final."""
    side = 72 * inches
    places = (ax.transScale + ax.transLimits).transform(points) * side
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in places]
    for name, point, (x, y) in zip(names, points, places, strict=True):
        width = 0.62 * _SIZE * len(name)
        rises = [sign * (line + 0.7) * (_SIZE + 2) for line in range(min(len(names), _FARTHEST)) for sign in (1, -1)]
        boxes = {
            (dx, dy): Bbox.from_bounds(x + dx - width * (dx < 0), y + dy - _SIZE / 2, width, _SIZE)
            for dy, dx in itertools.product(rises, (_GAP, -_GAP))
        }
        inside = [offset for offset, box in boxes.items() if min(box.min) >= 0 and max(box.max) <= side]
        offset = min(inside or boxes, key=lambda offset: boxes[offset].count_overlaps(taken))
        taken.append(boxes[offset])
        left = offset[0] > 0
        line = {"arrowstyle": "-", "color": "gray", "linewidth": 0.5, "shrinkA": 0, "relpos": (0 if left else 1, 0.5)}
        style = {"fontsize": _SIZE, "ha": "left" if left else "right", "va": "center", "bbox": {"pad": 0, "alpha": 0}}
        ax.annotate(name, tuple(point), offset, textcoords="offset points", arrowprops=line, **style)
