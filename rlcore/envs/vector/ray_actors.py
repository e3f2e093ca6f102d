"""Lanes hosted by Ray actors, any of which may be lost."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import tempfile
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from multiprocessing.connection import Client, Connection, Listener
from types import ModuleType
from typing import Any

import cloudpickle

from rlcore._base import limits, seeds
from rlcore._base.checks import UsageError, import_extra
from rlcore._base.ray_clusters import connected
from rlcore.envs.vector.patience import Far
from rlcore.envs.vector.workers import Calls, Factories, RemotePool, Replies, WorkerError, result_of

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
    """Lanes in Ray actors. One that is lost is replaced, and its lanes are loaded and set again."""

    def __init__(self, factories: Factories, count: int | None, address: str | None) -> None:
        super().__init__()
        self._ray = ray = import_extra("ray", "ray")
        self._actors: dict[int, Any] = {}
        self._cluster = _Cluster.join(ray, address)
        self.close = weakref.finalize(self, _stop, ray, self._actors, self._links, self._cluster)
        atexit.register(self.close)  # Before Ray's own handler, which was registered earlier.
        self._seeds: dict[int, int] = {}
        self._history: dict[int, dict[Hashable, bytes]] = {}
        self._losses: Counter[int] = Counter()
        self._losses_in_a_row: Counter[int] = Counter()
        try:
            count = count or max(int(ray.cluster_resources().get("CPU", 0)), FEWEST_ACTORS)
            count = min(count, len(factories))
            # They reserve no core, or a second env could wait for ever for the first one's.
            self._class = ray.remote(num_cpus=0)(_host())
            self.start(factories, limits.within("The number of actors", count, limits.WORKERS))
            for actor in range(count):
                self._attach(actor)
        except BaseException:
            self.close()
            raise

    def send(self, method: str, calls: Calls) -> list[Any]:
        results = super().send(method, calls)
        for (lane, args), result in zip(calls, results, strict=True):
            command = args[0] if method == "ask" else method
            if command == "act" and result is not None:
                self._losses_in_a_row.pop(lane % self._count, None)
            elif command == "seed":
                self._seeds[lane] = args[1]
            elif command in ("load", "set_attr"):
                history = self._history.setdefault(lane, {})
                history.pop(key := args[1] if command == "set_attr" else None, None)
                history[key] = cloudpickle.dumps((method, [(lane // self._count, args)]))
        return results

    def _is_open(self) -> bool:
        # Any call to a Ray that has been shut down would start another.
        return self.close.alive and bool(self._ray.is_initialized())

    def _start_worker(self, worker: int) -> None:
        """Nodes take actors in turn, by their cores. Ray would place these at random."""
        nodes = (node for node in self._ray.nodes() if node["Alive"])
        cores = {node["NodeID"]: math.ceil(node["Resources"].get("CPU", 0)) for node in nodes}
        places = sorted((core / n, node) for node, n in cores.items() for core in range(n))
        near = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        # Ray ignores a soft affinity of an actor that reserves no core.
        strategy = near(places[worker % len(places)][1], soft=False) if places else "DEFAULT"
        placed = self._class.options(scheduling_strategy=strategy)
        self._actors[worker] = placed.remote(sys.path, self._cluster.variables)

    def _attach(self, actor: int) -> None:
        """Give an actor on this machine a socket. Ray's calls cost milliseconds of processor."""
        lost = OSError, self._ray.exceptions.RayError  # The next call to it will report the loss.
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.suppress(*lost),
            Listener(f"{folder}/lanes", "AF_UNIX") as listener,
        ):
            if self._ray.get(self._actors[actor].connect.remote(listener.address)):
                self._links[actor] = listener.accept()
                self._actors[actor].serve.remote()

    def _replies(self, messages: dict[int, bytes], is_step: bool, far: Far = list) -> Replies:
        near = {actor: own for actor, own in messages.items() if actor in self._links}
        calls = {a: self._actors[a].answer.remote(m) for a, m in messages.items() if a not in near}

        def waiting() -> list[int]:
            refs = [*calls.values()]
            late = self._ray.wait(refs, num_returns=len(refs), timeout=0.1)[1] if refs else []
            return [lane for a, call in calls.items() if call in late for lane in self._lanes_of(a)]

        replies = super()._replies(near, is_step, waiting)
        for actor, call in calls.items():
            try:
                replies[actor] = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                replies[actor] = error
        return replies

    def _replace(self, actor: int, loss: Exception, message: bytes) -> Any:
        lanes, cause = list(self._lanes_of(actor)), str(loss).strip().rpartition("\n")[2]
        self._losses[actor] += 1
        self._losses_in_a_row[actor] += 1
        if message is self._shares[actor] or self._losses_in_a_row[actor] >= LOSSES:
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
        self._start_worker(actor)
        history = [step for lane in lanes for step in self._history.get(lane, {}).values()]
        new_seeds = [(place, (self._new_seed(lane),)) for place, lane in enumerate(lanes)]
        for step in self._shares[actor], *history, cloudpickle.dumps(("replace_lost", new_seeds)):
            if isinstance(reply := self._replies({actor: step}, False)[actor], Exception):
                return reply
            result_of(reply)
        self._attach(actor)
        return self._replies({actor: message}, False)[actor]

    def _new_seed(self, lane: int) -> int:
        """A seed that does not play the lane's first episodes again."""
        losses = self._losses[lane % self._count]
        return seeds.derive(self._seeds.get(lane, seeds.fresh()), seeds.Stream.LANE, losses)

    def _kill(self) -> None:
        while self._actors:
            self._ray.kill(self._actors.popitem()[1])
        self.close()


def _host() -> type:
    """The actors' class. A local class is sent by value, so it can put rlcore on the path."""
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
