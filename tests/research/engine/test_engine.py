"""`Engine` as its users call it."""

import jax
import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research import Engine
from research.engine.batch import LATEST, LATEST_UNLESS_END, Span, pack
from research.engine.scheduler import Scheduler

# With 20 new tokens each, these do not fit the pool together.
PROMPTS = ["a", "The quick brown fox jumps over the lazy dog, twice.", "0123456789abcdef", "x" * 440]


def ids_of(answers):
    return [answer.ids for answer in answers]


def test_greedy_ids_are_the_best_tokens_of_an_uncached_pass(tiny_engine, quick_compiles):
    [answer] = tiny_engine.generate([PROMPTS[1]], max_new_tokens=24)
    logits = jax.jit(lambda decoder, ids: decoder(ids))(
        tiny_engine.model.decoder, np.array([answer.prompt_ids + answer.ids])
    )
    assert answer.ids == logits[0, len(answer.prompt_ids) - 1 : -1].argmax(-1).tolist()
    assert (len(answer.ids), answer.finish) == (24, "length")
    assert answer.text == tiny_engine.tokenizer.decode(answer.ids)


def test_text_lists_and_arrays_are_the_same_prompt(tiny_engine):
    ids = [256, *tiny_engine.tokenizer.encode("hi")]
    first, *others = tiny_engine.generate(["hi", ids, np.array(ids), jax.numpy.array(ids)], 4)
    assert others == [first] * 3
    assert tiny_engine.generate([]) == []


def test_chat_applies_the_template_and_adds_no_second_start_token(tiny_engine):
    [answer] = tiny_engine.generate(["hi"], 1, chat=True)
    assert answer.prompt_ids == tiny_engine.tokenizer.encode("<s>user: hi</s><s>assistant:")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_k": 40, "top_p": 0.9}], ids=["greedy", "sampled"])
def test_answers_are_the_same_alone_batched_chunked_preempted_and_from_the_prompt_cache(tiny_engine, sampling):
    engine, options = tiny_engine.replace(cache="rk4v4"), {"max_new_tokens": 40, "ignore_end": True, **sampling}
    prompts = [*PROMPTS[:3], PROMPTS[3][:380]]
    cold = engine.replace(prompt_cache=False)
    alone = [cold.generate([prompt], **options)[0] for prompt in prompts]
    together, again = engine.generate(prompts, **options), engine.generate(prompts[::-1], **options)[::-1]
    assert together == again == cold.generate(prompts, **options) == alone
    assert engine.replace(chunk=23).generate(prompts, **options) == alone
    assert (together[3].preemptions, together[3].cached_tokens, again[3].cached_tokens) == (1, 0, 368)
    if not sampling:
        assert engine.replace(page_size=64).generate(prompts, **options) == alone


def test_a_second_turn_reuses_the_pages_of_the_first_answer(tiny_engine):
    engine = tiny_engine.replace(cache="rk4v4")
    [first] = engine.generate(["hi"], 40, ignore_end=True)
    turn = [*first.prompt_ids, *first.ids, 5, 6]
    [warm], [cold] = (e.generate([turn], 8) for e in (engine, engine.replace(prompt_cache=False)))
    assert (warm, warm.cached_tokens, cold.cached_tokens) == (cold, 32, 0)


def test_requests_join_and_leave_between_steps(tiny_engine):
    engine = tiny_engine.replace()
    first, dropped = engine.submit(PROMPTS[0], 12), engine.submit(PROMPTS[1], 12)
    while len(dropped.ids) < 3:
        engine.advance()
    engine.cancel(dropped)
    late, never = engine.submit(PROMPTS[2], 12), engine.submit(PROMPTS[3], 12)
    engine.cancel(never)
    assert engine.answer(first).finish is None
    streamed = []
    while engine.busy:
        streamed += [request.ids[-1] for request in engine.advance() if request is late]
    engine.cancel(first)  # Too late to change it.
    expected = tiny_engine.generate(PROMPTS[:3], 12)
    assert [engine.answer(first), engine.answer(late), streamed] == [expected[0], expected[2], expected[2].ids]
    assert [(r.ids, r.finish) for r in (dropped, never)] == [(expected[1].ids[:3], "cancelled"), ([], "cancelled")]
    assert engine.advance() == []
    for method in (engine.cancel, engine.answer):
        with pytest.raises(InputError, match="request that submit returned"):
            method(expected[0])


def test_a_dense_model_answers_alike_without_the_closing_call_and_one_request_at_a_time(tiny_engine):
    engine = tiny_engine.replace(closing_call=False, max_requests=1)
    assert engine.generate(PROMPTS[:3], 4) == tiny_engine.generate(PROMPTS[:3], 4)


def test_seeds_belong_to_requests(tiny_engine):
    a, b, c = ids_of(tiny_engine.generate(["hi"] * 3, 12, temperature=1.0, seed=[1, 2, 1]))
    assert a == c != b
    assert ids_of(tiny_engine.generate(["hi"], 12, temperature=1.0, seed=2)) == [b]
    assert ids_of(tiny_engine.replace(seed=2).generate(["hi"], 12, temperature=1.0)) == [b]


def test_an_end_token_stops_its_own_request_only(tiny_engine, write_checkpoint, edit_json, tmp_path):
    free = ids_of(tiny_engine.generate(PROMPTS[:2], 12, ignore_end=True))
    stop = next(i for i in range(2, 11) if free[0][i] not in free[0][:i] + free[1])
    edit_json(write_checkpoint(tmp_path) / "generation_config.json", eos_token_id=[257, free[0][stop]])
    engine = Engine.load(tmp_path, cache="f32", page_size=16, dtype="float32", route="reference", max_tokens=512)
    first, second = engine.generate(PROMPTS[:2], 12)
    assert (first.ids, first.finish) == (free[0][: stop + 1], "end")
    assert first.text == engine.tokenizer.decode(first.ids[:-1])
    assert (second.ids, second.finish) == (free[1], "length")
    assert ids_of(engine.generate(PROMPTS[:2], 12, ignore_end=True)) == free


def test_the_device_writes_nothing_for_a_span_after_its_end_token(tiny_engine):
    engine = tiny_engine
    state = engine.empty_state(engine.pages)
    state = state._replace(latest=state.latest.at[:3].set(np.array([257, 7, 257])))
    spans = [Span([token], 0, np.array([i]), i) for i, token in enumerate([LATEST_UNLESS_END] * 2 + [LATEST])]
    for _ in range(2):
        _, state = engine.step(engine.weights, state, pack(spans, 1, engine.table_pages))
    assert [np.asarray(pool.words[:3]).any(axis=(1, 2, 3)).tolist() for pool in state.pools] == [
        [False, True, True]
    ] * 2
    assert state.latest[0] == 257


def test_the_pool_can_be_filled_to_its_last_slot(tiny_engine):
    assert len(tiny_engine.generate([[7] * 510], 3)[0].ids) == 3
    answers = tiny_engine.generate([[i] * 120 for i in range(4)], 9, ignore_end=True)
    assert [(len(answer.ids), answer.preemptions) for answer in answers] == [(9, 0)] * 4
    with pytest.raises(InputError, match="needs 513 positions, but the pool holds 512"):
        tiny_engine.generate([[7] * 510], 4)


def test_a_growing_context_compiles_nothing(tiny_engine, caplog, quick_compiles):
    def compiles(engine, tokens):
        caplog.clear()
        with jax.log_compiles():
            engine.generate([[1, 2, 3]], tokens, ignore_end=True)
        return sum("Compiling" in message for message in caplog.messages)

    engine = tiny_engine.replace(max_tokens=400)  # A pool size that no other test has compiled for.
    assert compiles(engine, 3) > 0
    assert compiles(engine, 300) == 0


def test_the_host_reads_tokens_one_step_behind(tiny_engine, monkeypatch):
    engine, events = tiny_engine.replace(), []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda *arguments: events.append("step") or step(*arguments))
    record = Scheduler.record
    monkeypatch.setattr(Scheduler, "record", lambda *arguments: events.append("read") or record(*arguments))
    engine.generate(["hi"], 3)
    assert events == ["step", "step", "read", "step", "read", "read"]


def test_the_engine_survives_an_interrupt(tiny_engine, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before, other = tiny_engine.generate(["hi"], 5), tiny_engine.submit("hi", 5)
    while len(other.ids) < 2:
        tiny_engine.advance()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scheduler, "record", interrupt)
        tiny_engine.generate(["hi"], 50)
    assert tiny_engine.generate(["hi"], 5) == before == [tiny_engine.answer(other)]
    assert not tiny_engine.busy


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["hi", ""], {}, "prompt 1 is empty"),
        ([""], {"chat": True}, "prompt 0 is empty"),
        ([[]], {}, "prompt 0 is empty"),
        ([[1, 258]], {}, r"id 258, outside the vocabulary \(0 to 257\)"),
        ([[-1]], {}, "id -1"),
        ([[1.5]], {}, "text or a list of token ids"),
        ([1, 2], {}, "text or a list of token ids"),
        ([b"hi"], {}, "text or a list of token ids"),
        (["\udcff"], {}, "not valid Unicode"),
        ("hi", {}, r"write \[prompt\]"),
        (None, {}, "prompts must be a list, not NoneType"),
        ({"role": "user", "content": "hi"}, {}, "prompts must be a list, not dict"),
        (["hi"], {"seed": np.array(0.5)}, "seed must be a whole number"),
        (["hi"], {"ignore_end": "false"}, "ignore_end must be True or False"),
        ([[1]], {"chat": True}, "not text"),
        (["x" * 600], {}, "the pool holds 512; raise max_tokens"),
        (["x" * 5000], {}, "tiny-llama has 4096"),
        (["hi"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["hi"], {"temperature": -1}, "temperature"),
        (["hi"], {"seed": -1}, "seed"),
        (["hi"], {"seed": [1, 2]}, "2 seeds for 1 prompts"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_engine_goes_on(tiny_engine, prompts, options, message):
    before = tiny_engine.generate(["hi"], 3)
    with pytest.raises(InputError, match=message):
        tiny_engine.generate(prompts, **options)
    assert not tiny_engine.busy
    assert tiny_engine.generate(["hi"], 3) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "int3"}, "int3.*rot4"),
        ({"page_size": 24}, "24.*16"),
        ({"route": "fastest"}, "fastest.*reference"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"chunk": 0}, "chunk"),
        ({"memory": "lots"}, "lots.*24GiB"),
        ({"prompt_cache": "no"}, "prompt_cache"),
        ({"closing_call": 0}, "closing_call"),
        ({"state_dtype": "bfloat16"}, "bfloat16.*float32, float16"),
        ({"tiles": {"block": 64}}, "tiles must be"),
        ({"seed": 2**63}, "seed cannot be"),
        ({"max_requests": 0}, "max_requests"),
        ({"max_requests": 257}, "1 to 256"),
        ({"checkpoint_memory": "lots"}, "checkpoint_memory cannot be 'lots'"),
    ],
)
def test_bad_settings_are_refused_before_weights_are_read(write_checkpoint, tmp_path, options, message):
    (write_checkpoint(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        Engine.load(tmp_path, **options)


def test_a_checkpoint_without_a_tokenizer_takes_only_ids(golden):
    folder, ids, logits = golden("llama_tied")
    engine = Engine.load(folder, cache="f32", page_size=16, dtype="float32", route="reference", max_tokens=512)
    [answer] = engine.generate([ids], 1)
    assert (answer.ids, answer.text) == ([logits[-1].argmax()], "")
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        engine.generate(["hi"])


def test_replace_names_what_it_can_change(tiny_engine):
    with pytest.raises(InputError, match="cannot change 'dtype'; choose from cache, page_size"):
        tiny_engine.replace(dtype="bfloat16")


def test_replace_shares_weights_and_describes_itself(tiny_engine):
    engine = tiny_engine.replace(cache="rk8v4", page_size=np.int64(64), max_tokens=100)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (engine.weights, tiny_engine.weights)), strict=True))
    assert (engine.cache_name, engine.page_size, engine.max_tokens, engine.route) == ("rk8v4", 64, 128, "reference")
    assert (engine.weights_origin, engine.kv_bytes_per_token) == ("checkpoint", 2 * 102)
    assert (tiny_engine.cache_name, tiny_engine.kv_bytes_per_token) == ("f32", 2 * 512)
