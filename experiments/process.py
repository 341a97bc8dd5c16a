"""Calls a function in a new Python process, which cannot outlive its caller. This module is also that process."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from pallas_kernels.errors import InputError


class Died(Exception):
    """The process ended without an answer."""

    def __init__(self, cause: str, late: bool = False, killed: bool = False) -> None:
        """`killed` is by a SIGKILL from outside, which is how the system ends a process when memory runs out."""
        super().__init__(cause)
        self.late, self.killed = late, killed


def call_in_process[T](function: Callable[[], T], scratch: Path, log: Path, timeout: float | None = None) -> T:
    """What the process prints goes to `log`, and its `InputError` is raised here.

    `scratch` is a temporary folder of the caller's. If the caller is killed, the process removes it.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder, log.open("wb") as output:
        call = Path(folder) / "call"
        call.write_bytes(pickle.dumps(function))
        command = [sys.executable, "-P", "-u", "-X", "faulthandler", "-m", __name__, str(call), str(scratch)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        # In a session of its own, Ctrl-C reaches only the caller, and so is not taken for a crash.
        with subprocess.Popen(command, env=variables, start_new_session=True, **streams) as process:
            try:
                status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                raise Died(f"timed out after {timeout:g} s", late=True) from None
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # The second is macOS's.
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started, such as a compiler
                process.wait()
        if not (answer := call.with_name("answer")).exists():
            raise _death(status)
        value = pickle.loads(answer.read_bytes())
    if isinstance(value, InputError):
        raise value
    return value


@contextlib.contextmanager
def environment(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _death(status: int) -> Died:
    if status >= 0:
        return Died(f"its process exited with status {status}")
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    if name == "SIGKILL":
        return Died("its process was killed by SIGKILL, most likely for lack of memory", killed=True)
    return Died(f"its process crashed with {name}")


def _answer(call: Path, scratch: Path) -> None:
    lifeline = os.dup(0)  # The caller writes nothing to it, so a read returns only when the caller is gone.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_follow_caller, args=(lifeline, scratch), daemon=True).start()
    try:
        value = pickle.loads(call.read_bytes())()
    except InputError as error:
        value = InputError(str(error))
    call.write_bytes(pickle.dumps(value))
    call.replace(call.with_name("answer"))
    os._exit(0)  # After a fault, CUDA's own clean-up can hang.


def _follow_caller(lifeline: int, scratch: Path) -> None:
    with contextlib.suppress(OSError):
        os.read(lifeline, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _answer(*map(Path, sys.argv[1:]))
