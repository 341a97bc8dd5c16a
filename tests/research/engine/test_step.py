"""The step: its logits, its invariance on the reference route, and its use of memory."""

import jax
import numpy as np
import pytest

from research import Engine
from research.engine.batch import Span, pack

POOL_TOKENS = 512


def run(engine, sequences, cuts, width):
    """Each sequence's hidden states, when all are fed together up to each cut in turn, on shuffled pages."""
    pages = POOL_TOKENS // engine.page_size
    tables = np.array_split(np.random.default_rng(0).permutation(pages), len(sequences))
    state, hidden = engine.empty_state(pages), [[] for _ in sequences]
    for first, last in zip([0, *cuts], cuts, strict=False):
        step_width = 1 if last - first == 1 and width == 1 else 16
        owned = [
            (owner, Span(ids[start : min(start + 16, last)], start, tables[owner]))
            for owner, ids in enumerate(sequences)
            for start in range(first, min(last, len(ids)), 16)
        ]
        outputs, state = engine.step(engine.weights, state, pack([span for _, span in owned], step_width, pages))
        for (owner, span), rows in zip(owned, np.asarray(outputs.hidden), strict=False):
            hidden[owner].append(rows[: len(span.tokens)])
    return [np.concatenate(rows) for rows in hidden]


@pytest.mark.parametrize("case", ["llama_tied", "llama3_sharded", "qwen2_yarn", "qwen3_sliding"])
def test_prefill_and_32_decode_steps_give_the_logits_of_transformers(golden, case):
    folder, ids, expected = golden(case)
    engine = Engine.load(folder, cache="f32", page_size=16, dtype="float32", route="reference")
    [hidden] = run(engine, [ids], range(len(ids) - 32, len(ids) + 1), width=1)
    np.testing.assert_allclose(engine.model.decoder.vocabulary.logits(hidden), expected, atol=2e-5)


@pytest.mark.parametrize(("cache", "dtype"), [("f32", "float32"), ("rk4v4", "float32"), ("rot4", "bfloat16")])
def test_bits_do_not_depend_on_batch_page_size_or_chunking(tiny_checkpoint, cache, dtype):
    engine = Engine.load(tiny_checkpoint, cache=cache, page_size=16, dtype=dtype, route="reference")
    rng = np.random.default_rng(1)
    ids, short, long = (rng.integers(256, size=length) for length in (150, 37, 120))
    [whole] = run(engine, [ids], [150], width=16)
    other = engine.replace(page_size=32)
    for name, hidden in {
        "token by token": run(engine, [ids], range(1, 151), width=1)[0],
        "odd chunks": run(engine, [ids], [1, 6, 23, 64, 127, 129, 150], width=16)[0],
        "in a batch, on other pages": run(other, [short, ids, long], [100, *range(101, 151)], width=1)[1],
    }.items():
        np.testing.assert_array_equal(hidden.view(np.uint8), whole.view(np.uint8), err_msg=name)


def test_pools_are_updated_in_place(tiny_engine):
    state = tiny_engine.empty_state(32)
    addresses = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state.pools)]
    _, after = tiny_engine.step(tiny_engine.weights, state, pack([Span([1], 0, np.arange(1))], 1, 32))
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(after.pools)] == addresses


def test_the_gpu_step_is_one_program_that_lowers_a_layer_once_and_donates_every_pool(tiny_engine, monkeypatch):
    state = tiny_engine.empty_state(32)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        engine = tiny_engine.replace()
    batch = pack([Span([1, 2, 3], 0, np.arange(1), slot=0)], 16, 32)
    text = engine.step.trace(engine.weights, state, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("func.func private @_layer") == 1
    assert text.count("call @_layer(") == len(state.pools)
    assert text.count("tf.aliasing_output") == len(jax.tree.leaves(state))

    outputs, _ = engine.step(engine.weights, state, batch)
    assert outputs.tokens[0] == tiny_engine.generate([[1, 2, 3]], 1)[0].ids[0]
