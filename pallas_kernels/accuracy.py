"""How far a kernel's result is from the exact one."""

import numpy as np
from jaxtyping import ArrayLike


def relative_error(got: ArrayLike, wanted: ArrayLike) -> float:
    """`|got - wanted| / |wanted|`; infinite if `got` is not finite, or not zero where all of `wanted` is."""
    got, wanted = (np.asarray(x).astype(np.float64, copy=False) for x in (got, wanted))
    error = float(np.linalg.norm(got - wanted)) / max(float(np.linalg.norm(wanted)), 1e-300)
    return error if np.isfinite(error) else np.inf
