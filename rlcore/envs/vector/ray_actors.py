"""Lanes hosted by Ray actors, any of which may be lost."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import select
import sys
import tempfile
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from multiprocessing.connection import Client, Connection, Listener
from types import ModuleType
from typing import Any

import cloudpickle

from rlcore._base import limits, seeds
from rlcore._base.checks import UsageError, import_extra
from rlcore._base.ray_clusters import connected
from rlcore.envs.vector.workers import Calls, RemotePool, WorkerError, result_of

FEWEST_ACTORS = 16
"""A small cluster still gets this many, since a slow simulator often waits for something else."""
LOSSES = 4
"""How often in a row an actor may be lost with no step in between."""
_NICENESS = "RAY_worker_niceness"


class _Cluster:
    """The connection that all envs share. It ends with the last of them."""

    latest: Callable[[], _Cluster | None] = lambda: None

    def __init__(self, ray: ModuleType, address: str | None) -> None:
        self.address, self.users, self.stack = address, 0, contextlib.ExitStack()
        with contextlib.ExitStack() as starting:
            if _NICENESS not in os.environ:  # Ray's workers would yield to any other process.
                os.environ[_NICENESS] = "0"
                starting.callback(os.environ.pop, _NICENESS)
            self.variables = self.stack.enter_context(connected(ray, address))
        _Cluster.latest = weakref.ref(self)

    @staticmethod
    def join(ray: ModuleType, address: str | None) -> _Cluster:
        cluster = _Cluster.latest()
        if cluster is None or not cluster.users or not ray.is_initialized():
            cluster = _Cluster(ray, address)
        elif address not in (None, cluster.address):
            raise UsageError(
                f"Another env has its lanes on the Ray at {cluster.address!r}, and a process can "
                f"use one Ray at a time. Close that env before using {address!r}."
            )
        cluster.users += 1
        return cluster

    def leave(self) -> None:
        self.users -= 1
        if not self.users:
            self.stack.close()


class RayPool(RemotePool):
    """A lost actor's successor is told what had been loaded into its lanes, and set on them."""

    def __init__(
        self, factories: Sequence[Callable[[], Any]], count: int | None, address: str | None
    ) -> None:
        self._ray = ray = import_extra("ray", "ray")
        self._actors: dict[int, Any] = {}
        self._links: dict[int, Connection] = {}
        self._cluster = _Cluster.join(ray, address)
        self._stop = weakref.finalize(self, _stop, ray, self._actors, self._links, self._cluster)
        atexit.register(self._stop)  # Before Ray's own handler, which was registered earlier.
        self._seeds: dict[int, int] = {}
        self._history: dict[int, dict[Hashable, bytes]] = {}
        self._losses: Counter[int] = Counter()
        self._strikes: Counter[int] = Counter()
        try:
            count = count or max(int(ray.cluster_resources().get("CPU", 0)), FEWEST_ACTORS)
            count = limits.within(
                "The number of actors", min(count, len(factories)), limits.WORKERS
            )
            super().__init__(len(factories), count)
            self._first_messages = self._shares(factories)
            # They reserve no core, or a second env could wait for ever for the first one's.
            self._class = ray.remote(num_cpus=0)(_host())
            self._actors.update((actor, self._start(actor)) for actor in range(count))
            self._ask(self._first_messages)
            for actor in range(count):
                self._attach(actor)
        except BaseException:
            self.close()
            raise

    def send(self, method: str, calls: Calls) -> list[Any]:
        results = super().send(method, calls)
        for (lane, args), result in zip(calls, results, strict=True):
            if method == "act" and result is not None:
                self._strikes.pop(lane % self._count, None)
            elif method == "seed":
                self._seeds[lane] = args[0]
            elif method in ("load", "set_attr"):
                history = self._history.setdefault(lane, {})
                history.pop(key := args[0] if method == "set_attr" else None, None)
                history[key] = cloudpickle.dumps((method, [(lane // self._count, args)]))
        return results

    def close(self) -> None:
        self._stop()

    def _is_open(self) -> bool:
        # Any call to a Ray that has been shut down would start another.
        return self._stop.alive and bool(self._ray.is_initialized())

    def _start(self, actor: int) -> Any:
        """Nodes take actors in turn, by their cores. Ray would place these at random."""
        nodes = (node for node in self._ray.nodes() if node["Alive"])
        cores = {node["NodeID"]: math.ceil(node["Resources"].get("CPU", 0)) for node in nodes}
        places = sorted((core / n, node) for node, n in cores.items() for core in range(n))
        near = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        # Ray ignores a soft affinity of an actor that reserves no core.
        strategy = near(places[actor % len(places)][1], soft=False) if places else "DEFAULT"
        placed = self._class.options(scheduling_strategy=strategy)
        return placed.remote(sys.path, self._cluster.variables)

    def _exchange(self, messages: dict[int, bytes], is_step: bool) -> dict[int, bytes]:
        replies = self._replies(messages, is_step)
        for actor, message in messages.items():
            while isinstance(replies[actor], Exception):
                replies[actor] = self._replace(actor, replies[actor], message)
        return replies

    def _attach(self, actor: int) -> None:
        """Give an actor on this machine a socket. Ray's calls cost milliseconds of processor."""
        lost = OSError, self._ray.exceptions.RayError  # Its next call will show that too.
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.suppress(*lost),
            Listener(f"{folder}/lanes", "AF_UNIX") as listener,
        ):
            if self._ray.get(self._actors[actor].connect.remote(listener.address)):
                self._links[actor] = listener.accept()
                self._actors[actor].serve.remote()

    def _replies(self, messages: dict[int, bytes], is_step: bool = False) -> dict[int, Any]:
        """Each actor's reply, or the error that says that it has been lost."""
        replies: dict[int, Any] = {}
        near: dict[int, int] = {}
        far, poll = {}, select.poll()
        for actor, message in messages.items():
            if (link := self._links.get(actor)) is None:
                far[actor] = self._actors[actor].answer.remote(message)
            else:
                with contextlib.suppress(OSError):  # Reading from it will fail too.
                    link.send_bytes(message)
                near[link.fileno()] = actor
                poll.register(link, select.POLLIN)

        def silent() -> list[int]:
            for descriptor, _ in poll.poll(100) if near else ():
                poll.unregister(descriptor)
                try:
                    replies[near[descriptor]] = self._links[near[descriptor]].recv_bytes()
                except (EOFError, OSError):
                    replies[near[descriptor]] = WorkerError("Its process has ended.")
                del near[descriptor]
            if far and not near:
                replies.update(self._collect(far))
            return [lane for actor in (*near.values(), *far) for lane in self._lanes_of(actor)]

        self._patience.wait_for(silent, self._kill, is_step)
        return replies

    def _collect(self, pending: dict[int, Any]) -> dict[int, Any]:
        """Wait a moment, and take those of Ray's calls that have ended out of `pending`."""
        ray, replies = self._ray, {}
        ready = ray.wait([*pending.values()], num_returns=len(pending), timeout=0.1)[0]
        for actor in [actor for actor, reply in pending.items() if reply in ready]:
            try:
                replies[actor] = ray.get(pending.pop(actor))
            except ray.exceptions.RayError as error:
                replies[actor] = error
        return replies

    def _replace(self, actor: int, loss: Exception, message: bytes) -> Any:
        """Start another actor, and return its reply to the message that the lost one was sent."""
        lanes, cause = list(self._lanes_of(actor)), str(loss).strip().rpartition("\n")[2]
        self._losses[actor] += 1
        self._strikes[actor] += 1
        if message is self._first_messages[actor] or self._strikes[actor] >= LOSSES:
            self._kill()
            raise WorkerError(
                f"The Ray actor for lanes {lanes} can't be kept alive: {cause} Every node needs "
                "rlcore and the env's modules. To see why an env crashes, leave out ray=."
            ) from loss
        warnings.warn(
            f"The Ray actor for lanes {lanes} was lost: {cause} Another takes its place, and their "
            "episodes end as truncated.",
            stacklevel=2,
        )
        self._ray.kill(self._actors[actor])
        if actor in self._links:
            self._links.pop(actor).close()
        self._actors[actor] = self._start(actor)
        history = [step for lane in lanes for step in self._history.get(lane, {}).values()]
        new_seeds = [(place, (self._new_seed(lane),)) for place, lane in enumerate(lanes)]
        for step in (
            self._first_messages[actor],
            *history,
            cloudpickle.dumps(("replace_lost", new_seeds)),
        ):
            if isinstance(reply := self._replies({actor: step})[actor], Exception):
                return reply
            result_of(reply)
        self._attach(actor)
        return self._replies({actor: message})[actor]

    def _new_seed(self, lane: int) -> int:
        """One that does not play the lane's first episodes again."""
        losses = self._losses[lane % self._count]
        return seeds.derive(self._seeds.get(lane, seeds.fresh()), seeds.Stream.LANE, losses)

    def _kill(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.popitem()[1])
        self.close()


def _host() -> type:
    """The actors' class. Being local, it travels by value, and can say where rlcore lies."""
    module = result_of.__module__

    class LaneHost:
        def __init__(self, path: list[str], variables: dict[str, str]) -> None:
            sys.path[:0] = [folder for folder in path if folder not in sys.path]
            os.environ.update(variables)
            self.server = __import__(module, fromlist=["Server"]).Server()

        def answer(self, message: bytes) -> Any:
            return self.server.answer(message)

        def connect(self, path: str) -> bool:
            with contextlib.suppress(OSError):  # On another machine there is no such file.
                self.link = Client(path, "AF_UNIX")
            return hasattr(self, "link")

        def serve(self) -> None:
            self.server.serve(self.link)

        def close(self) -> None:
            self.server.close()

    return LaneHost


def _stop(
    ray: ModuleType, actors: dict[int, Any], links: dict[int, Connection], cluster: _Cluster
) -> None:
    try:
        while links:
            links.popitem()[1].close()
        if actors and ray.is_initialized():
            closing = [actor.close.remote() for actor in actors.values()]
            ray.wait(closing, num_returns=len(closing), timeout=3)
            for actor in actors.values():
                ray.kill(actor)
    finally:
        actors.clear()
        cluster.leave()
