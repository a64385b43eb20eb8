"""The process's compiled kernels. A thread of its own has them made by a child process, and loads them from disk.

Tracing holds Python's lock for seconds at a time, and changes torch's global state, so the server never does it.
"""

import atexit
import contextlib
import functools
import getpass
import hashlib
import importlib
import logging
import os
import platform
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import torch

from ...core.messages import first_line
from . import compiling
from .compiling import Kernel
from .forms import Form

log = logging.getLogger(__name__)
# The child takes seconds to start, and some hundreds of megabytes to keep.
_IDLE_SECONDS = 30
_MOST_KERNELS = 512
# If so many forms fail before any is compiled, the fault is not theirs.
_MOST_FAILURES = 3


class Compiler:
    """`kernels` holds those that are ready. A form that cannot be compiled stays eager, with the same answers."""

    def __init__(self) -> None:
        self.kernels: dict[Form, Kernel] = {}
        self._asked: set[Form] = set()
        self._queue: deque[Form] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._child: subprocess.Popen[str] | None = None
        self._failures = 0
        self._stopped = False
        atexit.register(self.close)

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def prepare(self) -> None:
        """Import what loading a kernel needs. Done beside a query, that would hold it up for a second or two."""
        # It warns on import wherever a CUDA toolkit is installed without a GPU, which is no concern of a kernel's.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        for module in compiling.LOADING_IMPORTS:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)

    def request(self, forms: Iterable[Form]) -> None:
        """Have kernels made in this order. It returns at once."""
        with self._changed:
            for form in forms:
                if form not in self._asked and len(self._asked) < _MOST_KERNELS and not self._stopped:
                    self._asked.add(form)
                    self._queue.append(form)
            if self._queue and self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="zoracle-compile", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def wait_for(self, form: Form) -> None:
        if form not in self.kernels:
            self.request([form])
            with self._changed:
                self._changed.wait_for(lambda: form not in self._queue)

    def rest(self) -> None:
        """Finish what was asked for, and end the child. The next one reads the environment anew."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)
            self._end_child()

    def close(self) -> None:
        """Stop for good. A thread that is still inside torch when Python ends would abort the process."""
        with self._changed:
            self._stopped, thread = True, self._thread
            self._changed.notify_all()
            if self._child is not None:
                self._child.kill()
        if thread is not None:
            thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._stopped, _IDLE_SECONDS)
                if self._stopped or not self._queue:
                    self._queue.clear()
                    self._end_child()
                    self._thread = None
                    self._changed.notify_all()
                    return
                form = self._queue[0]
            try:
                self.kernels[form] = self._kernel(form)
            except Exception as error:
                if not self._stopped:
                    log.warning("running without torch.compile, which failed: %s", first_line(error))
                self._failures += 1
                self._stopped |= not self.kernels and (self._failures >= _MOST_FAILURES or _is_hopeless(error))
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()

    def _kernel(self, form: Form) -> Kernel:
        text = form.to_json()
        file = _folder() / f"{hashlib.sha256((_fingerprint(form.device) + text).encode()).hexdigest()[:32]}.kernel"
        if file.exists():
            # One that is damaged is made again.
            with contextlib.suppress(Exception):
                return compiling.load(file)
        child = self._started_child()
        assert child.stdin is not None and child.stdout is not None
        print(file, text, sep="\n", file=child.stdin, flush=True)
        if (reply := child.stdout.readline().strip()) != compiling.DONE:
            raise RuntimeError(reply or "the compiler's process ended")
        return compiling.load(file)

    def _started_child(self) -> subprocess.Popen[str]:
        with self._changed:
            if self._stopped:
                raise RuntimeError("the compiler has stopped")
            if self._child is None or self._child.poll() is not None:
                self._end_child()
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {compiling.__name__} import main; main()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    encoding="utf-8",
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"},
                    # A Ctrl-C is the server's to handle. The child ends when its input does.
                    start_new_session=True,
                )
            return self._child

    def _end_child(self) -> None:
        if self._child is not None:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()
            self._child = None


@functools.cache
def compiler() -> Compiler:
    return Compiler()


def _is_hopeless(error: Exception) -> bool:
    """Whether there is no place for kernels, or no C++ compiler."""
    return isinstance(error, OSError) or "C++ compiler" in str(error)


def _folder() -> Path:
    """Beside torch's own cache. A kernel is code, so nobody else may be able to put one there."""
    default = Path(tempfile.gettempdir(), f"torchinductor_{_user()}")
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default, "zoracle")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if os.name == "posix" and (folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}; set TORCHINDUCTOR_CACHE_DIR to a folder of your own")
    return folder


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"


@functools.cache
def _fingerprint(device: str) -> str:
    """All that a kernel depends on, beyond its form."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    hardware = torch.backends.cpu.get_cpu_capability() if device == "cpu" else torch.cuda.get_device_name(device)
    flags = (
        Path("/proc/cpuinfo").read_text().partition("flags")[2].partition("\n")[0] if sys.platform == "linux" else ""
    )
    return " ".join(
        [hashlib.sha256(sources).hexdigest(), torch.__version__, sys.version, platform.machine(), hardware, flags]
    )
