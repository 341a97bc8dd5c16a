"""Text to token ids and back, and chat templates."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Self

import jinja2
import jinja2.sandbox
import tokenizers
from tokenizers import decoders, pre_tokenizers
from tokenizers.models import BPE

from models.files import Files
from pallas_kernels.errors import InputError


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """The variables that a template may use, such as `bos_token`."""

    @classmethod
    def load(cls, files: Files) -> Self:
        serialized = files.text("tokenizer.json")
        try:
            backend = tokenizers.Tokenizer.from_str(serialized)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"tokenizer.json of {files.source} does not load: {error}") from error
        backend.no_truncation()
        backend.no_padding()
        settings = files.json("tokenizer_config.json", optional=True)
        if files.find("chat_template.jinja"):
            template = files.text("chat_template.jinja")
        else:
            template = _default_template(files.source, settings.get("chat_template"))
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
        special = {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}
        return cls(backend, template, special)

    @classmethod
    def of_bytes(cls) -> Self:
        """One token per UTF-8 byte, so that models with random weights take text too."""
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return cls(backend)

    def files(self) -> dict[str, str]:
        """The text of the files from which `load` makes this tokenizer again, by name."""
        settings = {**self.special_tokens, "chat_template": self.chat_template}
        return {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """`special_tokens` adds those that the model expects around a prompt, such as Llama's start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:  # How Python passes on command-line bytes that it could not decode.
            raise InputError(f"the text is not valid Unicode at character {error.start}; give it as UTF-8") from None
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_prompt(self, text: str, chat: bool) -> list[int]:
        """With `chat`, the text is a user's message for the chat template, which writes its own start token."""
        if chat:
            return self.encode(self.render_chat([{"role": "user", "content": text}]))
        return self.encode(text, special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens."""
        return self.backend.decode(list(ids))

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The conversation as the model was trained to see it, up to the start of the assistant's turn."""
        if self.chat_template is None:
            raise InputError("this model has no chat template; pass chat=False")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own filter escapes for HTML and sorts keys; templates are written for one that does neither.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        try:
            return environment.from_string(self.chat_template).render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
                **self.special_tokens,
            )
        except Exception as error:  # A template's expressions can raise anything.
            raise InputError(f"the chat template failed: {error}") from error


def _default_template(source: str, given: object) -> str | None:
    """`given` is one template, or several by name."""
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    template = given.get("default") if isinstance(given, dict) else given
    if not isinstance(template, str | None):
        raise InputError(f"tokenizer_config.json of {source}: chat_template must be text, or a list of named templates")
    return template


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
