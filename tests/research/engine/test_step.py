"""The step: its logits, its invariance on the reference route, and its use of memory."""

import numpy as np
import pytest

from pallas_kernels.matmul import XLA
from research import Engine
from research.engine.batch import Span, pack
from research.engine.step import run_layer
from tests.grids import some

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
def test_prefill_and_32_decode_steps_give_the_logits_of_transformers(golden, case, quick_compiles):
    folder, ids, expected = golden(case)
    engine = Engine.load(folder, cache="f32", page_size=16, dtype="float32", route="reference")
    [hidden] = run(engine, [ids], range(len(ids) - 32, len(ids) + 1), width=1)
    np.testing.assert_allclose(engine.model.decoder.vocabulary.logits(hidden), expected, atol=2e-5)


@pytest.mark.parametrize(("cache", "dtype"), some([("rk4v4", "float32"), ("rot4", "bfloat16")], ("rot4", "bfloat16")))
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


def test_a_layer_updates_its_pool_in_place_and_makes_no_copy(tiny_engine):
    [pool, _], batch = tiny_engine.empty_state(1024).pools, pack([Span([1], 0, np.arange(1))], 1, 32)
    arguments = tiny_engine.mixers[0], XLA, tiny_engine.weights.layers[0], pool, np.zeros((1, 1, 128), np.float32)
    memory = run_layer.lower(*arguments, batch.spans).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.words.nbytes
    assert memory.temp_size_in_bytes < pool.words.nbytes / 4
