"""A researcher's function in place of a built-in kernel, for the calls that it serves."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax

from pallas_kernels.errors import InputError

type Kernel = Callable[..., Any]

_PARAMETERS = {
    "attention": (("q", "cache", "batch"), ("scale", "window", "causal")),
    "gdn": (("params", "inputs", "state", "batch"), ("shape",)),
    "matmul": (("x", "weight"), ("norm", "bias", "gated", "residual", "dtype")),
}
"""Each operation's positional and keyword parameters."""
OPERATIONS = tuple(_PARAMETERS)


def serves[F: Kernel](takes: Callable[[Any], bool]) -> Callable[[F], F]:
    """Marks a kernel that is only for the calls that `takes` accepts. The route's built-in kernel runs the others."""

    def mark(function: Any) -> Any:
        function.serves = takes
        return function

    return mark


@dataclasses.dataclass(frozen=True, eq=False)
class OwnKernel:
    operation: str
    function: Kernel
    """Any callable. `functools.partial` gives it arguments of its own."""

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise InputError(f"unknown operation {self.operation!r}; choose from {', '.join(OPERATIONS)}")
        positional, keywords = _PARAMETERS[self.operation]
        wanted = f"a function ({', '.join(positional)}, *, {', '.join(keywords)})"
        if isinstance(self.function, type) or not callable(self.function):
            raise InputError(f"the {self.operation} kernel cannot be {self.function!r}; give {wanted}")
        if clashes := [name for name in self._arguments if name in keywords]:
            raise InputError(f"{self.name} cannot fix {clashes[0]}, which each call gives; rename that argument")
        try:
            inspect.signature(self.function).bind(*positional, **dict.fromkeys(keywords))
        except (TypeError, ValueError) as error:
            cause = error.__cause__ or error
            raise InputError(
                f"{self.name} cannot be called for {self.operation}: {cause}; "
                f"give {wanted}, and a value for each further parameter"
            ) from None

    @property
    def name(self) -> str:
        """With its arguments, and no space: a column may list several kernels."""
        arguments = ",".join(f"{name}={value}" for name, value in self._arguments.items())
        name = getattr(self._bare, "__name__", type(self._bare).__name__)
        return "".join((f"{name}({arguments})" if arguments else name).split())

    def serves(self, call: object) -> bool:
        takes = getattr(self.function, "serves", None) or getattr(self._bare, "serves", None)
        return takes is None or bool(takes(call))

    def run[T](self, like: T, *operands: Any, static: Mapping[str, Any], **arrays: Any) -> T:
        """Refuses a result whose shapes and types are not those of `like`."""
        result = _traced_once(self, tuple(static.items()), operands, arrays)
        if (got := _types(result)) != (wanted := _types(like)):
            raise InputError(f"{self.name} returns {got}, and this {self.operation} call needs {wanted}")
        return result

    @property
    def _bare(self) -> Kernel:
        return self.function.func if isinstance(self.function, functools.partial) else self.function

    @property
    def _arguments(self) -> dict[str, Any]:
        bare = self._bare
        fields = dataclasses.fields(bare) if dataclasses.is_dataclass(bare) else ()
        changed = {field.name: value for field in fields if (value := getattr(bare, field.name)) != field.default}
        return changed | (self.function.keywords if isinstance(self.function, functools.partial) else {})


class OwnKernels(NamedTuple):
    attention: OwnKernel | None = None
    gdn: OwnKernel | None = None
    matmul: OwnKernel | None = None

    @classmethod
    def of(cls, kernels: "Mapping[str, Kernel] | Self | None") -> Self:
        if isinstance(kernels, cls):
            return kernels
        if not isinstance(kernels, Mapping | None):
            raise InputError(f"kernels cannot be {kernels!r}; give functions by operation, as {{'attention': mine}}")
        return cls(**{operation: OwnKernel(operation, function) for operation, function in (kernels or {}).items()})


@jax.jit(static_argnums=(0, 1))
def _traced_once(kernel: OwnKernel, static: tuple[tuple[str, Any], ...], operands: tuple, arrays: dict) -> Any:
    """Without the `jit`, every layer would lower its own copy of the kernel."""
    return kernel.function(*operands, **dict(static), **arrays)


def _types(tree: Any) -> str:
    if not isinstance(tree, tuple | list):
        return f"{tree.dtype}{list(tree.shape)}" if hasattr(tree, "dtype") else type(tree).__name__
    return f"{type(tree).__name__ * hasattr(tree, '_fields')}({', '.join(map(_types, tree))})"
