"""`Engine` as its users call it."""

import jax
import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research import Engine
from research.engine.scheduler import Scheduler

# With 20 new tokens each, these do not fit the pool together.
PROMPTS = ["a", "The quick brown fox jumps over the lazy dog, twice.", "0123456789abcdef", "x" * 440]


def ids_of(answers):
    return [answer.ids for answer in answers]


def test_greedy_ids_are_the_best_tokens_of_an_uncached_pass(tiny_engine):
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
def test_answers_are_the_same_alone_batched_chunked_and_after_waiting(tiny_engine, sampling):
    engine = tiny_engine.replace(cache="rk4v4")
    alone = [engine.generate([prompt], 20, **sampling)[0] for prompt in PROMPTS]
    assert engine.generate(PROMPTS, 20, **sampling) == alone
    assert engine.replace(chunk=23).generate(PROMPTS, 20, **sampling) == alone


def test_seeds_belong_to_requests(tiny_engine):
    a, b, c = ids_of(tiny_engine.generate(["hi"] * 3, 12, temperature=1.0, seed=[1, 2, 1]))
    assert a == c != b
    assert ids_of(tiny_engine.generate(["hi"], 12, temperature=1.0, seed=2)) == [b]
    assert ids_of(tiny_engine.replace(seed=2).generate(["hi"], 12, temperature=1.0)) == [b]


def test_an_end_token_stops_its_own_request_only(tiny_engine, write_checkpoint, edit_json, tmp_path):
    free = ids_of(tiny_engine.generate(PROMPTS[:2], 12))
    stop = next(i for i in range(2, 11) if free[0][i] not in free[0][:i] + free[1])
    edit_json(write_checkpoint(tmp_path) / "generation_config.json", eos_token_id=[257, free[0][stop]])
    engine = Engine.load(tmp_path, cache="f32", page_size=16, dtype="float32", route="reference", max_tokens=512)
    first, second = engine.generate(PROMPTS[:2], 12)
    assert (first.ids, first.finish) == (free[0][: stop + 1], "end")
    assert first.text == engine.tokenizer.decode(first.ids[:-1])
    assert (second.ids, second.finish) == (free[1], "length")


def test_the_pool_can_be_filled_to_its_last_slot(tiny_engine):
    assert len(tiny_engine.generate([[7] * 510], 3)[0].ids) == 3
    with pytest.raises(InputError, match="needs 513 positions, but the pool holds 512"):
        tiny_engine.generate([[7] * 510], 4)


def test_a_growing_context_compiles_nothing(tiny_engine, caplog):
    def compiles(engine, tokens):
        caplog.clear()
        with jax.log_compiles():
            engine.generate([[1, 2, 3]], tokens)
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

    before = tiny_engine.generate(["hi"], 5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scheduler, "record", interrupt)
        tiny_engine.generate(["hi"], 5)
    assert tiny_engine.generate(["hi"], 5) == before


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
    assert tiny_engine.generate(["hi"], 3) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "int3"}, "int3.*rot4"),
        ({"page_size": 24}, "24.*16"),
        ({"route": "fastest"}, "fastest.*reference"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"chunk": 0}, "chunk"),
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


def test_replace_shares_weights_and_describes_itself(tiny_engine):
    engine = tiny_engine.replace(cache="rk8v4", page_size=64, max_tokens=100)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (engine.weights, tiny_engine.weights)), strict=True))
    assert (engine.cache_name, engine.page_size, engine.max_tokens, engine.route) == ("rk8v4", 64, 128, "reference")
    assert (engine.weights_origin, engine.kv_bytes_per_token) == ("checkpoint", 2 * 102)
    assert (tiny_engine.cache_name, tiny_engine.kv_bytes_per_token) == ("f32", 2 * 512)
