"""Text from a file's bytes, however the file was saved."""

import codecs

from pallas_kernels.errors import InputError

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(data: bytes, name: str) -> str:
    """With its line ends made `\\n`. `name` is what an error calls the file."""
    encoding = next((encoding for mark, encoding in _ENCODINGS.items() if data.startswith(mark)), "utf-8-sig")
    advice = "save it as UTF-8, or as UTF-16 with a byte order mark"
    try:
        content = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{name} is not {error.encoding.upper()} text (line {line}); {advice}") from None
    if "\0" in content:  # a binary file, or UTF-16 without its mark
        raise InputError(f"{name} is not UTF-8 text (it holds NUL bytes); {advice}")
    return content.replace("\r\n", "\n").replace("\r", "\n")
