"""Checks a kernel of one's own against float64, with or without a GPU."""

from typing import Any

from pallas_kernels.attention import trials as attention
from pallas_kernels.errors import InputError
from pallas_kernels.gdn import trials as gdn
from pallas_kernels.matmul import trials as matmul
from pallas_kernels.own import Kernel, OwnKernel
from pallas_kernels.trials import run_trials


def check_kernel(operation: str, function: Kernel, *, detect_races: bool = True, **shape: Any) -> str:
    """Checks a function for `attention`, `gdn` or `matmul` on the calls that it serves, and reports each in a line.

    The first fault raises an `InputError` that says what to change. Every case is lowered for CUDA. Without a GPU,
    Mosaic GPU kernels then run in the interpreter, which needs jax 0.12.

    Args:
        detect_races: Whether the interpreter looks for them.
        shape: For attention `cache`, `heads`, `kv_heads`, `head_dim`, `page_size` and `latent`. For GDN `key_heads`,
            `value_heads`, `key_dim`, `value_dim` and `state_dtype`. For matmul `weights`, `inputs` and `outputs`.
    """
    kernel = OwnKernel(operation, function)
    cases = {"attention": attention, "gdn": gdn, "matmul": matmul}[operation]
    defaults = cases.trials.__kwdefaults__
    if unknown := [name for name in shape if name not in defaults]:
        raise InputError(f"the check of {operation} takes no {unknown[0]!r}; choose from {', '.join(defaults)}")
    sizes = ", ".join(f"{name}={getattr(size, 'name', size)}" for name, size in (defaults | shape).items() if size)
    lines = run_trials(kernel, cases.trials(kernel, **shape), cases.TOLERANCE, detect_races)
    return "\n".join([f"{kernel.name}, with {sizes}", *lines])
