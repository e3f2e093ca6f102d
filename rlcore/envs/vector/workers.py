"""Pools, which call the methods of objects that live in this process or in worker processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

import cloudpickle

from rlcore._base import runtime
from rlcore._base.checks import MistakeError, UsageError
from rlcore._persist.pickling import for_another_process
from rlcore.envs.vector.patience import Far, Patience

_warned: dict[Any, Any] = {}  # A warning that several workers give is shown once.
Factories = Sequence[Callable[[], Any]]
Calls = Sequence[tuple[int, tuple[Any, ...]]]
Replies = dict[int, Any]


class WorkerError(MistakeError, RuntimeError):
    """A worker process has died, or raised an error that can't be sent back as it is."""


class WorkerTracebackError(Exception):
    """Holds a worker's traceback, as the cause of the error that it raised."""


class LocalPool:
    """The objects live here. They are the lanes `first`, `first + stride` and so on."""

    def __init__(self, factories: Factories, first: int = 0, stride: int = 1) -> None:
        self.first, self.stride = first, stride
        self.items: list[Any] = []
        try:
            for factory in factories:
                self.items.append(factory())
        except Exception as error:
            if self.items or first:  # If the very first fails, all lanes would.
                self._name_lane(error, len(self.items))
            with contextlib.suppress(Exception):
                self.close()
            raise

    def send(self, method: str, calls: Calls) -> list[Any]:
        """Call `method` on each indexed object with its arguments, and return the results."""
        items, results = self.items, []
        try:
            for index, args in calls:
                results.append(getattr(items[index], method)(*args))
        except Exception as error:
            self._name_lane(error, index)
            raise
        return results

    def act(self, actions: Sequence[object]) -> list[Any]:
        """`send` of each object's action, with less work for each."""
        results: list[Any] = []
        try:
            for item, action in zip(self.items, actions, strict=True):
                results.append(item.act(action))
        except Exception as error:
            self._name_lane(error, len(results))
            raise
        return results

    def _name_lane(self, error: Exception, index: int) -> None:
        """Put the lane in the error's message if that is plain text, else in a note."""
        lane = f"lane {self.first + index * self.stride}"
        if len(error.args) == 1 and isinstance(text := error.args[0], str) and str(error) == text:
            error.args = (f"{text} (in {lane})",)
        if f"(in {lane})" not in str(error):
            error.add_note(f"It was raised in {lane}.")

    def close(self) -> None:
        """Close every object."""
        for item in self.items:
            item.close()


class RemotePool:
    """The objects live in `count` other processes, and object `i` in number `i % count`.

    Attributes:
        close: Closes every object and ends the processes. It also runs when the pool is dropped.
    """

    close: weakref.finalize[Any, Any]

    def __init__(self) -> None:
        runtime.keep_freed_memory()  # Replies with images are large.
        self._links: dict[int, Connection] = {}
        self._busy, self._patience = False, Patience()

    def start(self, factories: Factories, count: int) -> None:
        """Start the processes, and have each build its share of the objects."""
        self._size, self._count = len(factories), count
        try:
            self._shares = {w: _share(factories[w::count], w, count) for w in range(count)}
            for worker in range(count):
                self._start_worker(worker)
            self._ask(self._shares)
        except BaseException:
            self.close()
            raise

    def send(self, method: str, calls: Calls) -> list[Any]:
        """Call `method` on each indexed object with its arguments, and return the results."""
        count = self._count
        work: dict[int, list[Any]] = {}
        for index, args in calls:
            work.setdefault(index % count, []).append((index // count, args))
        messages = {worker: cloudpickle.dumps((method, jobs)) for worker, jobs in work.items()}
        replies = self._ask(messages, is_step=method in ("act", "reset"))
        results = {worker: iter(reply) for worker, reply in replies.items()}
        return [next(results[index % count]) for index, _ in calls]

    def act(self, actions: Sequence[object]) -> list[Any]:
        """`send` of each object's action."""
        return self.send("act", [*enumerate(zip(actions))])

    def _ask(self, messages: dict[int, bytes], is_step: bool = False) -> dict[int, Any]:
        if not self._is_open() or self._busy:
            why = "was interrupted in the middle of a step" if self._is_open() else "is closed"
            raise WorkerError(f"This env {why}. Make a new one with make_vec.")
        self._busy = True
        replies = self._replies(messages, is_step)
        for worker, message in messages.items():
            while isinstance(replies[worker], Exception):
                replies[worker] = self._replace(worker, replies[worker], message)
        self._busy = False
        return {worker: result_of(replies[worker]) for worker in messages}

    def _replies(self, messages: dict[int, bytes], is_step: bool, far: Far = list) -> Replies:
        """Each worker's reply, or the error that says that it has been lost."""
        replies: Replies = {}
        for worker, message in messages.items():
            with contextlib.suppress(OSError):  # Reading from it will fail too.
                self._links[worker].send_bytes(message)
        lanes = {self._links[worker].fileno(): self._lanes_of(worker) for worker in messages}
        self._patience.wait(lanes, self._kill, is_step, far)
        for worker in messages:
            try:
                replies[worker] = self._links[worker].recv_bytes()
            except (EOFError, OSError):
                replies[worker] = WorkerError("Its process has ended.")
        return replies

    def _lanes_of(self, worker: int) -> range:
        return range(worker, self._size, self._count)

    def _is_open(self) -> bool:
        return self.close.alive

    def _start_worker(self, worker: int) -> None:
        raise NotImplementedError

    def _replace(self, worker: int, loss: Exception, message: bytes) -> Any:
        """Raise, or start another worker and return its reply to the lost one's message."""
        raise NotImplementedError

    def _kill(self) -> None:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        raise TypeError("Worker processes can't be pickled; use the env's copy().")


def _share(factories: Factories, first: int, stride: int) -> bytes:
    """The first message to a process, from which it makes its `LocalPool`."""
    try:
        return bytes(cloudpickle.dumps((factories, first, stride)))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"The env's function can't be sent to a worker ({error}). Let it create what it "
            "needs itself, or use processes=False and no ray=."
        ) from error


class WorkerPool(RemotePool):
    """New interpreters on this machine, which get their factories by value.

    Unlike multiprocessing's, they neither fork a process that has threads nor import the user's
    script again, so a script needs no `__main__` guard.
    """

    def __init__(self, factories: Factories, count: int) -> None:
        super().__init__()
        self._processes: list[Popen[bytes]] = []
        self.close = weakref.finalize(self, _stop, self._processes, self._links)
        self.start(factories, count)

    def _start_worker(self, worker: int) -> None:
        ours, theirs = socket.socketpair()
        self._links[worker] = Connection(ours.detach())
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
        with theirs:
            command, kept = [sys.executable, "-c", code, str(theirs.fileno())], [theirs.fileno()]
            # Ctrl-C goes to the terminal's whole session, and it is for the parent to act on it.
            process = Popen(command, stdin=PIPE, pass_fds=kept, start_new_session=True)
        self._processes.append(process)

    def _replace(self, worker: int, loss: Exception, message: bytes) -> Any:
        self.close()
        raise WorkerError(
            f"The worker process for lanes {list(self._lanes_of(worker))} died with exit "
            f"status {self._processes[worker].returncode}: it crashed, was killed or ran out of "
            "memory. To find out why, use processes=False."
        )

    def _kill(self) -> None:
        for process in self._processes:
            # Each leads a group of its own, which holds whatever its envs have started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        self.close()


def result_of(reply: bytes) -> Any:
    """What a `Server` answered. Its warnings are shown, and its error raised."""
    result, trace, warned = pickle.loads(reply)
    for text, kind, file, line in warned:
        warnings.warn_explicit(text, kind, file, line, registry=_warned)
    if trace is None:
        return result
    raise result from WorkerTracebackError(f"in a worker process:\n{trace}")


def _stop(processes: list[Popen[bytes]], links: dict[int, Connection]) -> None:
    for link in links.values():
        link.close()
    deadline = time.monotonic() + 3
    for process in processes:
        with process:  # Leaving the block closes its stdin, and waits for it.
            with contextlib.suppress(TimeoutExpired):
                process.wait(timeout=max(deadline - time.monotonic(), 0.1))
            process.kill()


def serve() -> None:
    """A worker's main function. It builds the objects, and answers until the parent hangs up."""
    # A scheduler signals every process of a job, and the parent needs us for its checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    (server := Server()).serve(connection)
    server.close()


class Server:
    """A worker's side. The first message builds its objects, and the others call them."""

    def __init__(self) -> None:
        runtime.keep_freed_memory()
        self._pool: LocalPool | None = None
        self._warned: list[tuple[object, ...]] = []
        vars(warnings)["showwarning"] = self._note  # The parent shows them, under its own filters.

    def _note(self, text: object, *where: object) -> None:
        self._warned.append((str(text), *where[:3]))

    def serve(self, connection: Connection) -> None:
        """Answer until the other end hangs up."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                connection.send_bytes(self.answer(connection.recv_bytes()))

    def answer(self, message: bytes) -> bytes:
        """The reply, for `result_of`."""
        try:
            request, result = pickle.loads(message), None
            if self._pool is None:
                self._pool = LocalPool(*request)
            else:
                result = self._pool.send(*request)
            may_hold_an_env = request[0] in ("ask", "call")
            dumps = for_another_process if may_hold_an_env else cloudpickle.dumps
            reply: bytes = dumps((result, None, self._warned))
        except Exception as error:
            reply = _pickled_error(error, self._warned)
        self._warned.clear()
        return reply

    def close(self) -> None:
        """Close the objects."""
        if self._pool is not None:
            self._pool.close()


def _pickled_error(error: Exception, warned: object) -> bytes:
    trace = traceback.format_exc()
    try:
        reply: bytes = cloudpickle.dumps((error, trace, warned))
        pickle.loads(reply)
    except Exception:
        text = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        reply = pickle.dumps((WorkerError(text), trace, ()))
    return reply


def _exit_with_parent() -> None:
    """The parent holds our stdin open for as long as it lives, even if an env is stuck."""
    while os.read(0, 1):
        pass
    os._exit(1)
