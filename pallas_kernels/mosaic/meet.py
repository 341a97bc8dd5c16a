"""A barrier for the warps of a warpgroup."""

from jax.experimental.mosaic import gpu as mgpu

from pallas_kernels.mosaic.inline import inline


def meet() -> None:
    """Orders their ordinary loads and stores. Unlike `commit_smem` it has no fence, so it is not for bulk copies."""
    inline(mgpu.utils.warpgroup_barrier, lambda: None, [])()
