import collections
import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from models import flax_repair


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    inside: object


@dataclasses.dataclass
class Unregistered:
    inside: object


class Holder(nnx.Module):
    def __init__(self, held):
        self.held = nnx.data(held)


@pytest.mark.parametrize(
    ("wrap", "found"), [(Registered, 1), (lambda x: collections.OrderedDict(inside=x), 1), (Unregistered, 0)]
)
def test_flax_looks_for_weights_in_the_types_that_jax_takes_for_nodes_and_in_no_other(wrap, found, monkeypatch):
    monkeypatch.setattr(nnx.graphlib, "JAX_PYTREE_REGISTRY", flax_repair._NodeTypes())
    holder = Holder(wrap(nnx.Param(jnp.ones(2))))
    assert sum(isinstance(node, nnx.Param) for _, node in nnx.iter_graph(holder)) == found
