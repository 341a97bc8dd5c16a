"""Which implementation of an operation runs on this machine."""

import jax

from pallas_kernels.errors import InputError

ROUTES = ("auto", "reference", "hopper")


def on_hopper() -> bool:
    device = jax.devices()[0]
    return device.platform == "gpu" and getattr(device, "compute_capability", "").startswith("9.")


def resolve_route(route: str) -> str:
    """`auto` becomes the best route of this device; one that cannot run here is an error."""
    if route not in ROUTES:
        raise InputError(f"unknown route {route!r}; choose from {', '.join(ROUTES)}")
    if route == "auto":
        return "hopper" if on_hopper() else "reference"
    if route == "hopper" and not on_hopper():
        found = jax.devices()[0].device_kind
        raise InputError(f"route 'hopper' needs an H100 or H200, and JAX runs on {found}; choose auto or reference")
    return route
