"""The prompts that speculation is measured on: built-in ones, a user's file, and documents at depth."""

import json
from dataclasses import dataclass
from pathlib import Path

from models import Tokenizer
from models.encoding import decode_text
from pallas_kernels.errors import InputError
from research.text import Text

_PASSAGE = (
    "The lighthouse on Karrow Point was built in 1871 from granite that came by barge from the mainland. Its first "
    "keeper, Edith Maren, climbed the 114 steps four times a night to trim the wick and wind the clockwork. In the "
    "great storm of 1893 the sea broke the windows of the lamp room, and she kept the flame alight behind a wet sail "
    "until morning. Eleven fishing boats found the harbour that night. The light was made automatic in 1962, and the "
    "keeper's cottage is now a small museum that opens on Sundays."
)
_BUILT_IN = {
    "essay": "Write a short essay on why cities grew up beside rivers, and on what those rivers mean to them today.",
    "code": "Write a Python class for a least-recently-used cache with get and put methods, type hints and docstrings.",
    "math": (
        "A cyclist leaves at 9:00 and rides at 18 km/h. A friend follows on the same road at 9:40, at 24 km/h. "
        "When and where does the friend catch up? Work it out step by step."
    ),
    "french": "Explique en français, à un enfant de dix ans, pourquoi il y a des saisons.",
    "quote": f"Repeat the following text exactly, word for word.\n\n{_PASSAGE}",
}
_RETELL = "\n\nRetell the end of the text above in your own words, in about 400 words."
_KEYS = ("prompt", "text", "turns")


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str | tuple[int, ...]
    """Text, or token ids."""

    def ids(self, tokenizer: Tokenizer | None, chat: bool) -> tuple[int, ...]:
        """With `chat`, text is a user's message for the chat template."""
        if not isinstance(self.prompt, str):
            return self.prompt
        if tokenizer is None:
            raise InputError(f"the model has no tokenizer.json, so it cannot read {self.name}; give token ids")
        return tuple(tokenizer.encode_prompt(self.prompt, chat))


def builtin_tasks() -> list[Task]:
    return [Task(name, prompt) for name, prompt in _BUILT_IN.items()]


def read_tasks(path: str | Path) -> list[Task]:
    """One for each line that is not blank: its text in a .txt file, and its JSON in a .jsonl file."""
    name, suffix = repr(str(path)), Path(path).suffix.lower()
    if suffix not in (".txt", ".jsonl"):
        raise InputError(f"the prompts {name} must be a .txt or .jsonl file, with one prompt on each line")
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the prompts {name}: {error.strerror}") from None
    tasks = [
        Task(f"line {number}", line if suffix == ".txt" else _parse(line, f"line {number} of {name}"))
        for number, raw in enumerate(decode_text(data, name).split("\n"), 1)
        if (line := raw.strip())
    ]
    if not tasks:
        raise InputError(f"{name} holds no prompt; write one on each line")
    return tasks


def as_prompt(value: object, label: str) -> str | tuple[int, ...]:
    if isinstance(value, str) and value.strip():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{label} is not valid Unicode at character {error.start}") from None
        return value
    if isinstance(value, list) and value and all(type(token) is int for token in value):
        return tuple(value)
    raise InputError(f"{label} must be text or a list of token ids, and not empty")


def document_tasks(text: Text, tokenizer: Tokenizer, tokens: int, count: int, chat: bool) -> list[Task]:
    """Stretches of a text that start evenly apart, to be retold, or without `chat` continued."""
    ids = tokenizer.encode(text.content)
    if len(ids) < tokens + count - 1:
        raise InputError(
            f"{text.name} has {len(ids)} tokens, too few for {count} x {tokens} with different starts; "
            "lower context, or give data.path a longer text"
        )
    stride = min((len(ids) - tokens) // max(count - 1, 1), tokens)
    stretches = (tuple(ids[i * stride : i * stride + tokens]) for i in range(count))
    return [Task("the document", tokenizer.decode(stretch) + _RETELL if chat else stretch) for stretch in stretches]


def _parse(line: str, label: str) -> str | tuple[int, ...]:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f'{label} is not JSON ({error.msg}); write each as {{"prompt": "..."}} on one line') from None
    if isinstance(value, dict):
        fields = {key.strip().lower(): field for key, field in value.items()}
        if (key := next((key for key in _KEYS if key in fields), None)) is None:
            raise InputError(f"{label} has none of the keys {', '.join(_KEYS)}")
        value = fields[key]
        if key == "turns" and isinstance(value, list) and value:
            value = value[0]
    return as_prompt(value, f"the prompt on {label}")
