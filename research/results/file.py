"""results.csv: one row per measurement. A crash, a full disk or a second writer costs no earlier row."""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from pallas_kernels.errors import InputError

type Row = Mapping[str, object]

SCHEMA = 1  # goes up when a column changes its meaning, not when one is added
BASELINE = "bf16"  # the format that the others are set beside

# Every file has these columns; an experiment's own go between the two lists.
LEADING = [
    "schema",
    "experiment",
    "model",
    "weights_origin",
    "cache",
    "page_size",
    "route",
    "kernel",
    "device",
    "status",
    "error",
]
TRAILING = ["seed", "job", "started", "commit", "decodelab_version", "jax_version", "flax_version", "python_version"]

# A spreadsheet runs a cell that starts like a formula. Such text gets an apostrophe, which reading takes off again.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


class ResultsFile:
    """Adding a job's rows takes the same time however many there are.

    The file is read again only after someone else has changed it. It is written anew, and replaced in one move, only
    for a new column or in place of a failed job's rows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[Row] = []
        """As they are spelled in the file, when it was last read or added to."""
        self._columns: list[str] = []  # empty if the file cannot be added to as it stands
        self._attempts: dict[object, dict[object, bool]] = {}  # by job and start, whether every row is ok
        self._stamp: tuple[int, ...] | None = None
        self._refresh()

    def has_finished(self, job: str) -> bool:
        self._refresh()
        return any(self._attempts.get(job, {}).values())

    def append(self, rows: Sequence[Row], replacing: str | None = None) -> None:
        """`replacing` is a job whose earlier rows give way to these, unless it has finished."""
        new = [{"schema": SCHEMA} | {name: _escape(value) for name, value in row.items()} for row in rows]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(self.path, "lock")):
            self._refresh()
            if replacing in self._attempts and not self.has_finished(str(replacing)):
                self._rewrite([*(row for row in self.rows if row.get("job") != replacing), *new])
            elif all(name in self._columns for row in new for name in row):
                self._extend(new)
            else:
                self._rewrite([*self.rows, *new])
            self._stamp = _stamp(self.path)

    def _refresh(self) -> None:
        if (stamp := _stamp(self.path)) != self._stamp:
            text, whole = read_content(self.path) if stamp else ("", False)
            columns, rows = read_cells(self.path, text)
            self._hold(columns if whole and text.endswith("\n") else [], rows)
            self._stamp = stamp

    def _hold(self, columns: list[str], rows: Sequence[Row]) -> None:
        self._columns, self.rows, self._attempts = columns, [], {}
        self._note(rows)

    def _note(self, rows: Sequence[Row]) -> None:
        self.rows += rows
        for row in rows:
            attempts, started = self._attempts.setdefault(row.get("job") or "", {}), row.get("started")
            attempts[started] = attempts.get(started, True) and row.get("status") == "ok"

    def _extend(self, rows: Sequence[Row]) -> None:
        """What is about to be added is noted first, so that `read_content` knows a part of it for what it is."""
        addition, note, size = _encode(self._columns, rows), _beside(self.path, "adding"), self.path.stat().st_size
        _write(note, "wb", b"%d %d\n%b" % (SCHEMA, size, addition))
        try:
            _write(self.path, "ab", addition)
        except BaseException:
            os.truncate(self.path, size)
            raise
        note.unlink()
        self._note(rows)

    def _rewrite(self, rows: Sequence[Row]) -> None:
        own = dict.fromkeys(name for row in rows for name in row)
        columns = [*LEADING, *(name for name in own if name not in LEADING + TRAILING), *TRAILING]
        draft = _beside(self.path, "new")
        try:
            _write(draft, "wb", _encode(columns, [dict(zip(columns, columns, strict=True)), *rows]))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        _beside(self.path, "adding").unlink(missing_ok=True)
        self._hold(columns, rows)


def read_content(path: Path) -> tuple[str, bool]:
    """The file's text, less the rows of a writer that stopped partway, and whether that is all of it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None
    try:
        head, _, addition = _beside(path, "adding").read_bytes().partition(b"\n")
        size = int(head.removeprefix(b"%d " % SCHEMA))
    except (OSError, ValueError):
        addition, size = b"", len(content)
    torn = size < len(content) < size + len(addition) and addition.startswith(content[size:])
    try:
        return (content[:size] if torn else content).decode("utf-8-sig"), not torn
    except UnicodeDecodeError:
        raise _not_ours(path) from None


def read_cells(path: Path, text: str) -> tuple[list[str], list[Row]]:
    """The header and the rows of the text of a file, which must be one of ours."""
    csv.field_size_limit(2**31 - 1)  # a long prompt is one cell
    reader = csv.DictReader(io.StringIO(text.lstrip("\r\n"), newline=""))
    try:
        rows: list[Row] = [row for row in reader if any(row.values())]
    except csv.Error:
        raise _not_ours(path) from None
    columns = list(reader.fieldnames or [])
    if (columns and "schema" not in columns) or any(row["schema"] != str(SCHEMA) or None in row for row in rows):
        raise _not_ours(path)
    return columns, rows


def _not_ours(path: Path) -> InputError:
    return InputError(f"{str(path)!r} is not a results file of schema {SCHEMA}; move it, or choose another folder")


def _escape(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\ufffd")  # CSV readers stop at a NUL
    return f"'{text}" if text.startswith(_ESCAPED) else text


def _encode(columns: Sequence[str], rows: Iterable[Row]) -> bytes:
    text = io.StringIO(newline="")
    csv.DictWriter(text, columns).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        with path.open("rb") as file:  # A network file system answers from its cache unless the file is opened.
            status = os.fstat(file.fileno())
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
