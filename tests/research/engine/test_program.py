import jax
import jax.numpy as jnp
import numpy as np

from research.engine.batch import LATEST, Span, pack
from research.engine.program import Program, _packed, programs_compiled
from research.engine.sampling import Sampling
from research.engine.scheduler import Plan
from research.engine.speculation.batch import pack_drafting


def test_a_batch_arrives_whole_in_one_array():
    sampling = Sampling(0.7, top_k=5, top_p=0.9, key=(2**32 - 1, 2**31))
    spans = [
        Span([LATEST], 9, np.array([3, 1]), 0, sampling, 2, False),
        Span([7, 8], 0, np.array([4]), 1, state=1, prefill=True),
    ]
    batch, program = pack(spans, 16, 3), Program(lambda weights, state, batch: (batch, state + 1))
    assert {x.dtype.name for x in jax.tree.leaves(batch)} == {"int32", "uint32", "float32", "bool"}
    assert len(program.trace((), jnp.zeros(1), batch).jaxpr.in_avals) == 2
    arrived, _ = program((), jnp.zeros(1), batch)
    jax.tree.map(
        lambda got, sent: np.testing.assert_array_equal(got, sent, strict=True), jax.device_get(arrived), batch
    )


def round_of(drafts):
    return pack_drafting(Plan([Span([LATEST], 9, np.array([3]), 0, stop=12)], 1, [], drafts=drafts), 2)


def test_each_draft_length_has_its_own_place_in_the_table_of_programs():
    assert len({hash(_packed(round_of(drafts))[0]) for drafts in range(16)}) == 16


def test_programs_are_counted_as_they_compile():
    program, before = Program(lambda weights, state, batch: (batch.stops, state)), programs_compiled()
    for drafts in (1, 2, 1, 2):
        program((), (), round_of(drafts))
    assert programs_compiled() == before + 2
