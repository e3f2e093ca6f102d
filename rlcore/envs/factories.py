"""`make_vec` and `make_atari`, which build envs with lanes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, overload

import gymnasium

from rlcore._base import checks, limits, runtime
from rlcore._base.checks import UsageError, UsageTypeError
from rlcore.envs.adapters.adapt import EnvLike, as_env, is_env, make
from rlcore.envs.adapters.atari import atari_game
from rlcore.envs.adapters.reset_options import checked, give
from rlcore.envs.base import AbstractEnv
from rlcore.envs.examples.control import in_arrays
from rlcore.envs.vector.arrays import ArrayEnv, lane_count
from rlcore.envs.vector.base import VectorEnv
from rlcore.envs.vector.driver import driver_of
from rlcore.envs.vector.ray_actors import RayPool
from rlcore.envs.vector.separate import backend_for
from rlcore.envs.vector.tensors import TensorEnv
from rlcore.envs.vector.workers import Factories, LocalPool, RemotePool, WorkerPool

if TYPE_CHECKING:
    import torch


def make_vec(
    env: str | Callable[[], EnvLike] | type[ArrayEnv],
    n: int,
    processes: bool | int = False,
    *,
    reset_options: Mapping[str, Any] | None = None,
    arrays: bool = False,
    device: str | torch.device | None = None,
    ray: str | bool | None = None,
) -> VectorEnv:
    """Make `n` lanes of an env.

    Args:
        env: A Gymnasium id, or a function that makes a new env. A subclass of `ArrayEnv` is
            called with `n`.
        n: The number of lanes.
        processes: True spreads the lanes over worker processes, one for each core at most;
            a number says how many. It pays only when a step is slow.
        reset_options: What each lane's resets pass as `options=`, as for `as_env`.
        arrays: Step all lanes at once, in the built-in `ArrayEnv` for CartPole, Pendulum, Acrobot
            or MountainCar.
        device: With `arrays`, makes that env a `TensorEnv` on this torch device. A subclass of
            `TensorEnv` is given it as `device=`.
        ray: Host the lanes in Ray actors: "local" starts Ray on this machine, and an address joins
            a cluster. A local Ray has no dashboard and sends no usage statistics. Each lane gets
            an actor, up to the cluster's number of cores or 16, whichever is more, unless
            `processes` gives another number. The actors are spread over the nodes by their cores,
            and reserve none. Those on this machine are reached through a Unix socket, so they need
            a POSIX system. The connection ends when the last such env is closed, unless your
            script initialised Ray itself.
    """
    n = lane_count(n)
    if is_env(env) or not (isinstance(env, str) or callable(env)):
        raise UsageTypeError(
            f"make_vec takes an id or a function that makes a new env for each lane, not {env!r}. "
            "For example: make_vec(lambda: MyEnv(), 4)."
        )
    if not isinstance(ray, str | bool | None) or ray == "":
        raise UsageTypeError(f'ray takes "local" or an address such as "head:6379", got {ray!r}.')
    is_tensor_class = isinstance(env, type) and issubclass(env, TensorEnv)
    if device is not None and not (is_tensor_class or (arrays and isinstance(env, str))):
        raise UsageError("device= needs an id with arrays=True, or a subclass of TensorEnv.")
    if arrays or is_array_class(env):
        if processes is not False or ray:
            raise UsageError("An ArrayEnv steps its lanes here, so leave out processes= and ray=.")
        return _array_env(env, n, reset_options, device)
    factory: Callable[..., EnvLike] = functools.partial(make, env) if isinstance(env, str) else env
    if isinstance(env, str) and (processes or ray):
        with make(env) as probe:  # A mistyped id is reported here, not from a worker.
            # The spec travels, since a worker has not seen what the script registered.
            factory = functools.partial(gymnasium.make, probe.get_attr("spec"))
    options = checked(reset_options)
    drivers = [lambda: driver_of(as_env(factory(), reset_options=options))] * n
    return VectorEnv(backend_for(_pool_of(drivers, processes, ray), n))


def _pool_of(drivers: Factories, processes: int, ray: str | bool | None) -> LocalPool | RemotePool:
    if processes is False and not ray:
        return LocalPool(drivers)
    if os.name != "posix":
        raise UsageError("Workers need Linux or macOS. Leave out processes= and ray=.")
    if ray:
        count = None if isinstance(processes, bool) else checks.count("processes", processes)
        return RayPool(drivers, count, None if ray is True else ray)
    count = runtime.allotted_cores() if processes is True else checks.count("processes", processes)
    count = min(count, len(drivers))
    return WorkerPool(drivers, limits.within("The number of workers", count, limits.WORKERS))


@overload
def make_atari(id: str, n: None = None, **kwargs: Any) -> AbstractEnv: ...
@overload
def make_atari(
    id: str, n: int, *, processes: bool | int | None = None, **kwargs: Any
) -> VectorEnv: ...
def make_atari(
    id: str, n: int | None = None, *, processes: bool | int | None = None, **kwargs: Any
) -> AbstractEnv:
    """An Atari game with the standard preprocessing, or `n` lanes of it.

    A state is the last four steps' frames, grey and 84×84, and a step is four frames. An episode
    is a whole game, so losing a life does not end it. The rewards are its score; to learn from
    their signs, give the agent `reward_transform=np.sign`. Other keywords go to ale-py's env.

    `processes` is as for `make_vec`. By default the lanes are spread over the cores that this
    process may use. With one core, as in a sweep's trial, or on Windows, they stay in this process.
    """
    game = functools.partial(atari_game, id, **kwargs)
    if n is None:
        if processes:
            raise UsageError("One game needs no workers. Give n lanes, or leave out processes=.")
        return game()
    if processes is None:
        processes = os.name == "posix" and n != 1 and runtime.allotted_cores() > 1
    return make_vec(game, n, processes)


def is_array_class(source: object) -> bool:
    """Whether `source` is a subclass of `ArrayEnv`."""
    return isinstance(source, type) and issubclass(source, ArrayEnv)


def _array_env(source: Any, n: int, options: object, device: object) -> ArrayEnv:
    if isinstance(source, str):
        with make(source) as model:
            env = in_arrays(model, n, device)
    elif is_array_class(source):
        env = source(n) if device is None else source(n, device=device)
        if env.n != n:
            raise UsageError(f"{env!r} was asked for {n} lanes. Take them as its first argument.")
    else:
        raise UsageTypeError(
            f"arrays=True takes an id or a subclass of ArrayEnv, not {checks.name_of(source)}. "
            "Put any wrappers around the result."
        )
    if options is not None:
        give(env, options)
    return env
