import pytest

from models import Tokenizer
from pallas_kernels.errors import InputError
from research.measure.prompts import Task, document_tasks, read_tasks
from research.text import Text

PROMPTS = ["=1+1, déjà\u2028vu", '{"not": json}']
LINES = {"txt": PROMPTS, "jsonl": ['{"id": 7, "Prompt": "=1+1, déjà\u2028vu"}', r'"{\"not\": json}"']}


@pytest.mark.parametrize("suffix", LINES)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", " \r")])
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, suffix, encoding, end):
    path, (first, second) = tmp_path / f"mine.{suffix if end == '\n' else suffix.upper()}", LINES[suffix]
    path.write_bytes(end.join([first, "", "\t", second, ""]).encode(encoding))
    assert read_tasks(path) == [Task("line 1", PROMPTS[0]), Task("line 4", PROMPTS[1])]


def test_json_lines_hold_line_breaks_ids_and_turns(tmp_path):
    (path := tmp_path / "mine.jsonl").write_text('{"text": " a\\nb"}\n[3, 4]\n{"turns": ["first", "second"]}')
    assert [task.prompt for task in read_tasks(path)] == [" a\nb", (3, 4), "first"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '"fine"\n\n{"prompt": ', "line 3 of .* is not JSON"),
        ("a.jsonl", '{"question": "Why?"}', "line 1 of .* none of the keys prompt"),
        ("a.jsonl", '"fine"\n{"prompt": 12}', "line 2 of .* text or a list of token ids"),
        ("a.jsonl", '{"prompt": " "}', "line 1 of .* not empty"),
        ("a.jsonl", r'"\ud83d"', "line 1 of .* not valid Unicode"),
        ("a.txt", "\n \n", "holds no prompt"),
        ("a.csv", "prompt\nWhy?", r"\.txt or \.jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_tasks(tmp_path / name)


def test_each_request_gets_its_own_stretch_of_the_document():
    tokenizer, text = Tokenizer.of_bytes(), Text("letters", "abcdefgh")
    tasks = document_tasks(text, tokenizer, 4, 3, chat=False)
    assert [tokenizer.decode(task.prompt) for task in tasks] == ["abcd", "cdef", "efgh"]
    assert document_tasks(text, tokenizer, 4, 1, chat=True)[0].prompt.startswith("abcd\n\nRetell")
    with pytest.raises(InputError, match="letters has 8 tokens, too few for 2 x 8"):
        document_tasks(text, tokenizer, 8, 2, chat=False)
