"""Worker processes for work that may run away or crash: templates, tokenizers and grammars.

Forking beside gRPC's threads is unsafe, and `multiprocessing` would run the user's script again.
So this module runs as a program of its own, and the processes form a tree:

    root          imports the libraries, once for the life of the front door's process
    fork server   loads one `ForkServer`'s state, such as a tokenizer
    worker        runs jobs on that state, whose memory it shares with its parent

Each has a socket to the front door, and is killed when the front door's end of it closes.
"""

import asyncio
import atexit
import gc
import importlib
import io
import math
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar, TypeVarTuple

from truedraft_cluster.frontend.executors import INLINE_BYTES, in_thread
from truedraft_cluster.protocol.errors import RequestError, UnavailableError, locate_bug, log_bug
from truedraft_cluster.protocol.json_input import PickleReader, die_with_parent
from truedraft_workers.utils.startup import importing

FAST_WORKERS = 4
FAST_CPU_SECONDS = 0.25
"""A job that takes longer starts again in a slow pool, where only other slow jobs wait for it."""

_PRELOADED = ("input_processor", "grammar_check")
_ENVIRONMENT = {
    # The libraries would start a thread on every core, and the cores belong to the ranks.
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}
_ATTEMPTS = 4
"""Each of the three processes can take a message while it dies, and so cost an attempt."""
_JOB_TIMEOUT_SECONDS = 120.0
_LENGTH_BYTES = 8

# There is a thread for every worker that can be busy, so that no job waits for one.
_PICKLERS = ThreadPoolExecutor(16, "pickler")

_State = TypeVar("_State")
_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_Worker = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class OverLimitError(Exception):
    """The job is too large for its pool, or ran out of processor time."""


class CrashError(RequestError):
    """The job crashed its worker."""

    summary = None


class _Root:
    """The root process, as the front door sees it. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self._stop)

    def start(self) -> socket.socket:
        """Does not wait for the imports, so an early call lets them overlap the model's load."""
        with self._lock:
            if self._running is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,  # A panic's message may quote a request.
                        env=os.environ | _ENVIRONMENT,
                        process_group=0,  # Ctrl-C must not reach it while requests drain.
                    )
                self._running = process, ours
            return self._running[1]

    def fork(self, state_file: int) -> socket.socket:
        with self._lock:
            try:
                return _request_fork(self.start(), state_file)
            except OSError:
                self._stop()
                return _request_fork(self.start(), state_file)

    def _stop(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


ROOT = _Root()


class ForkServer(Generic[_State]):
    """A process that holds what `load` returns. It starts when needed, and again if it dies."""

    def __init__(self, load: Callable[[], _State]) -> None:
        self._state_file = io.FileIO(os.memfd_create("state"), "w")
        self._state_file.write(pickle.dumps(load))
        self._control: socket.socket | None = None

    def start(self) -> socket.socket:
        if self._state_file.closed:
            raise UnavailableError("the server is shutting down")
        self._control = self._control or ROOT.fork(self._state_file.fileno())
        return self._control

    def fork(self) -> socket.socket:
        try:
            return _request_fork(self.start())
        except OSError:
            self._stop()
            return _request_fork(self.start())

    def close(self) -> None:
        """Its workers end with it."""
        self._state_file.close()
        self._stop()

    def _stop(self) -> None:
        if self._control:
            self._control.close()
            self._control = None


class ProcessPool(Generic[_State]):
    """Runs up to `size` jobs at once, each in a worker. It lives on one event loop.

    Unless the pool may `reuse` workers, each job gets a new one, which gives its memory back.
    """

    def __init__(
        self,
        server: ForkServer[_State],
        size: int,
        cpu_seconds: float | None = None,
        max_bytes: float = math.inf,
        reuse: bool = False,
    ) -> None:
        self._server = server
        self._slots = asyncio.Semaphore(size)
        self._cpu_seconds = cpu_seconds
        self._max_bytes = max_bytes
        self._reuse = reuse
        self._idle: list[_Worker] = []
        self.jobs = 0
        """Running and waiting."""

    async def run(self, function: Callable[[_State, *_Args], _T], *args: *_Args) -> _T:
        """Calls `function` with the server's state and the arguments. Cancelling kills the worker.

        Raises `OverLimitError`, `CrashError`, or the function's own `RequestError`.
        """
        job = (function, args, self._cpu_seconds)
        self.jobs += 1
        try:
            async with self._slots:
                data = await in_thread(_PICKLERS, partial(_pickle, job, self._max_bytes))
                for _ in range(_ATTEMPTS):
                    with suppress(OSError, EOFError):
                        result: _T = await self._attempt(data)
                        return result
                    self.close()  # Whatever killed that worker may have killed the idle ones.
        finally:
            self.jobs -= 1
        raise UnavailableError("the processes that tokenize and check grammars do not answer")

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()

    async def _attempt(self, job: bytes) -> Any:
        """Raises `OSError` or `EOFError` if the worker was killed or frozen from outside."""
        if self._idle:
            reader, writer = self._idle.pop()
        else:
            reader, writer = await asyncio.open_unix_connection(sock=self._server.fork())
        kind = "died"
        try:
            async with asyncio.timeout(_JOB_TIMEOUT_SECONDS):
                writer.write(_framed(job))
                size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                unpickle = partial(pickle.load, PickleReader(await reader.readexactly(size)))
            is_small = size <= INLINE_BYTES
            kind, value = unpickle() if is_small else await in_thread(_PICKLERS, unpickle)
        finally:
            if self._reuse and kind != "died":
                self._idle.append((reader, writer))
            else:
                writer.transport.abort()
        if kind == "returned":
            return value
        if kind == "raised":
            raise value
        if kind == "failed":
            raise log_bug(*value)
        if value == -signal.SIGPROF:
            raise OverLimitError
        if value in (-signal.SIGKILL, -signal.SIGTERM):
            raise EOFError
        raise CrashError(f"the request crashed a worker process, with status {value}")


@contextmanager
def cpu_limit(seconds: float | None) -> Iterator[None]:
    """In a worker: the kernel kills it if the block takes longer. An outer limit stays in force.

    It counts processor time, so that a busy machine does not make a job too slow.
    """
    if seconds is None or signal.getitimer(signal.ITIMER_PROF)[0]:
        yield
        return
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class _BoundedBuffer(io.BytesIO):
    """The pickler calls `write` for each 64 KiB, which also lets other threads take the GIL."""

    max_bytes = math.inf

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self.max_bytes:
            raise OverLimitError
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A request may hold a transport's own containers, which cannot be pickled as they are."""
        if isinstance(value, Mapping):
            return dict, (), None, None, iter(value.items())
        if isinstance(value, Sequence) and not isinstance(value, str | tuple):
            return list, (), None, iter(value)
        return NotImplemented


def _pickle(value: object, max_bytes: float) -> bytes:
    buffer = _BoundedBuffer()
    buffer.max_bytes = max_bytes
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES) + data


def _request_fork(control: socket.socket, *files: int) -> socket.socket:
    """Returns a socket to the child, without waiting for it to exist."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            control.setblocking(False)
            socket.send_fds(control, [b"."], [theirs.fileno(), *files])
        except OSError:
            ours.close()
            raise
    return ours


# The rest runs in the child processes.


def _serve_forks(control: socket.socket, child_main: Callable[..., None]) -> None:
    """Forks for each socket that arrives, and reports on that socket how the child ended."""
    gc.freeze()  # A child's collector would write to every object, and so copy its page.
    children: dict[int, socket.socket] = {}
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        poller = select.poll()
        poller.register(control, select.POLLIN)
        poller.register(woken, select.POLLIN)
        for connection in children.values():
            poller.register(connection, select.POLLRDHUP)
        ready = dict(poller.poll())
        if woken in ready:
            os.read(woken, 4096)
        for pid, connection in list(children.items()):
            if hung_up := connection.fileno() in ready:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if hung_up else os.WNOHANG)
            if ended:
                report = pickle.dumps(("died", os.waitstatus_to_exitcode(status)))
                with children.pop(pid), suppress(OSError):
                    connection.send(_framed(report), socket.MSG_DONTWAIT)
        if control.fileno() in ready:
            if not (files := socket.recv_fds(control, 1, 2)[1]):
                return
            connection = socket.socket(fileno=files.pop(0))
            if (pid := os.fork()) == 0:
                try:
                    die_with_parent()
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for inherited in (control, *children.values()):
                        inherited.close()
                    child_main(connection, *files)
                finally:
                    os._exit(1)
            children[pid] = connection
            for file in files:
                os.close(file)


def _run_fork_server(control: socket.socket, state_file: int) -> None:
    state = pickle.loads(os.pread(state_file, os.fstat(state_file).st_size, 0))()
    _serve_forks(control, partial(_run_worker, state))


def _run_worker(state: object, connection: socket.socket) -> None:
    incoming = connection.makefile("rb")
    while size := int.from_bytes(incoming.read(_LENGTH_BYTES)):
        function, args, cpu_seconds = pickle.loads(incoming.read(size))
        try:
            with cpu_limit(cpu_seconds):
                reply = "returned", function(state, *args)
        except RequestError as error:
            reply = "raised", error
        except Exception as error:
            reply = "failed", locate_bug(error)
        connection.sendall(_framed(pickle.dumps(reply)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with importing():
        for name in _PRELOADED:
            importlib.import_module(f"{__package__}.{name}")
    _serve_forks(socket.socket(fileno=sys.stdin.fileno()), _run_fork_server)
    os._exit(0)
