import pytest

from models import Tokenizer
from models.files import Files
from pallas_kernels.errors import InputError

HELLO = [{"role": "user", "content": "héllo"}]


@pytest.fixture
def folder(write_checkpoint, tmp_path):
    return write_checkpoint(tmp_path)


def load(folder):
    return Tokenizer.load(Files(str(folder)))


def test_special_tokens_are_added_only_on_request(folder):
    tokenizer = load(folder)
    assert tokenizer.encode("ab", special_tokens=True) == [256, *tokenizer.encode("ab")]
    assert tokenizer.decode(tokenizer.encode("ab", special_tokens=True)) == "ab"


def test_stored_truncation_does_not_cut_a_text(folder, edit_json):
    edit_json(folder / "tokenizer.json", truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0})
    assert len(load(folder).encode("x" * 100)) == 100


def test_bytes_round_trip():
    tokenizer, text = Tokenizer.of_bytes(), "naïve 日本\n"
    assert len(tokenizer.encode(text)) == len(text.encode())
    assert tokenizer.decode([*tokenizer.encode(text), 100_000]) == text


def test_template_from_the_tokenizer_config(folder):
    assert load(folder).render_chat(HELLO) == "<s>user: héllo</s><s>assistant:"


def test_named_templates_and_tokens_written_as_objects(folder, edit_json):
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates, bos_token={"content": "<go>"}, pad_token={})
    assert load(folder).render_chat(HELLO) == "<go>"


def test_a_template_file_wins_and_has_the_usual_extensions(folder):
    template = "  {% for m in messages %}\n{{ m | tojson }}{% break %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    assert load(folder).render_chat(HELLO * 2) == '{"role": "user", "content": "héllo"}'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "the chat template failed"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 1 + messages }}", "the chat template failed: unsupported operand"),
        (["{{ bos_token }}"], "chat_template must be text"),
    ],
)
def test_template_faults_are_input_errors(folder, edit_json, template, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InputError, match=message):
        load(folder).render_chat(HELLO)
