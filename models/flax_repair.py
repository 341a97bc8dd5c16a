"""Lets Flax be imported with jax 0.12.2. It must be imported before `flax.nnx` is.

Flax 0.12.12 asks a private table of JAX's whether a type is a pytree node, and jax 0.12.2 has no such table.
JAX's public `is_tree_node` gives the same answer.
"""

import jax
from jax._src import tree_util


class _NodeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


if not hasattr(tree_util, "_registry"):
    tree_util._registry = _NodeTypes()  # pyright: ignore[reportAttributeAccessIssue]
