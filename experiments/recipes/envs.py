"""The env that the command line names: an id or a user's own, with its keywords and wrappers."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_origin

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from rlcore._base import sources
from rlcore._base.checks import UsageError, UsageTypeError, suggestion
from rlcore.envs import AbstractEnv, as_env, make, make_vec, to_gymnasium
from rlcore.envs.adapters.adapt import is_env
from rlcore.envs.adapters.from_gymnasium import GymnasiumEnv
from rlcore.envs.examples.control import in_arrays
from rlcore.envs.factories import is_array_class

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class EnvMaker:
    """Makes a new env each time it is called.

    Args:
        hides_sets: Leave the `Sequence` and `Graph` fields out of a Dict observation too.

    Attributes:
        id: The env's Gymnasium id, or None for a user's own.
        left_out: The fields of a Dict observation that no agent can read, such as MiniGrid's text.
    """

    def __init__(
        self,
        reference: str,
        wrappers: Sequence[str] = (),
        keywords: Mapping[str, Any] | None = None,
        hides_sets: bool = False,
    ) -> None:
        self.reference, self.keywords, self.hides_sets = reference, keywords or {}, hides_sets
        self.left_out: list[str] = []
        self.id = _as_id(reference)
        self._source: Any = None if self.id else sources.find(reference, again=False)
        self._wrappers = [(name, _wrapper(name)) for name in wrappers]
        if is_env(self._source) and keywords:
            raise UsageError(
                f"{reference} is an env that is already made, so --env-kwargs can't reach it. "
                "Name its class, or a function that makes it."
            )

    def __call__(self) -> AbstractEnv:
        # Each lane, and the evaluation, needs an env of its own.
        env = self.wrapped(as_env(self._source).copy() if is_env(self._source) else self.bare())
        if type(env) is GymnasiumEnv and isinstance(space := env.state_space(), spaces.Dict):
            read = [key for key, part in space.items() if self._is_readable(part)]
            if read and len(read) < len(space):
                self.left_out = [repr(key) for key in space if key not in read]
                return as_env(gymnasium.wrappers.FilterObservation(env.env, read))
        return env

    def lanes(self, n: int, arrays: bool) -> AbstractEnv:
        """Make the env to train on, which is vectorised if `n` is above 1 or `arrays` is true."""
        if is_array_class(self._source):
            if n not in (1, (env := self._call_source(n)).n):
                raise UsageError(f"{env!r} has {env.n} lanes, and --lanes asks for {n}.")
            return self.wrapped(env)
        if arrays:
            return self.wrapped(in_arrays(self.bare(), n))
        return self() if n == 1 else make_vec(self, n)

    def bare(self) -> AbstractEnv:
        """Make the env with no wrappers. If the reference names an instance, return that."""
        if is_env(self._source):
            return as_env(self._source)
        try:
            env = make(self.id, **self.keywords) if self.id else self._call_source()
        except TypeError as error:
            found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if not found or found[1] not in self.keywords:
                raise
            known = list(dict.fromkeys(self._known_keywords()))
            hint = suggestion(found[1], known) or f" It takes {', '.join(known) or 'none'}."
            name = sources.shown(self.reference)
            raise UsageError(f"{name} has no keyword {found[1]!r}.{hint}") from None
        return _require_env(self.reference, env)

    def wrapped(self, env: AbstractEnv) -> AbstractEnv:
        """Put `env` inside the wrappers, with the first innermost."""
        for name, wrap in self._wrappers:
            given: object = env
            if _takes_gymnasium(wrap):
                given = env.env if type(env) is GymnasiumEnv else to_gymnasium(env)
            try:
                made = wrap(given)
            except (AssertionError, TypeError) as error:
                if "gymnasium.Env" not in str(error):
                    raise
                raise UsageTypeError(
                    f"{name} hands its env to a Gymnasium wrapper. To be given a Gymnasium env, "
                    "annotate its parameter, as in `def wrap(env: gymnasium.Env)`."
                ) from error
            env = _require_env(name, made)
        return env

    def _is_readable(self, space: gymnasium.Space[Any]) -> bool:
        if isinstance(space, spaces.Sequence):
            return not self.hides_sets and self._is_readable(space.feature_space)
        if isinstance(space, spaces.Graph):
            return not self.hides_sets
        return isinstance(space, (*_ARRAYS, spaces.Dict, spaces.Tuple))

    def _call_source(self, lanes: int = 1) -> Any:
        if not callable(self._source):
            raise UsageTypeError(
                f"{self.reference} is {self._source!r:.60}. Name an env, its class, or a function "
                "that makes one."
            )
        signature = inspect.signature(self._source)
        takes_lanes = is_array_class(self._source) and signature.parameters
        first = [lanes] if takes_lanes and "n" not in self.keywords else []
        signature.bind_partial(*first, **self.keywords)
        try:
            signature.bind(*first, **self.keywords)
        except TypeError as error:
            raise UsageTypeError(
                f"{self.reference} can't be called without arguments ({error}). Give them with "
                "--env-kwargs KEY=VALUE."
            ) from None
        return self._source(*first, **self.keywords)

    def _known_keywords(self) -> Iterator[str]:
        source = self._source
        if self.id:
            yield "max_episode_steps"
            spec = gymnasium.registry.get(self.id)
            source = spec and spec.entry_point
            source = load_env_creator(source) if isinstance(source, str) else source
        # A class that takes **kwargs most likely hands them to its base.
        for each in source.__mro__ if isinstance(source, type) else filter(None, [source]):
            parameters = inspect.signature(each).parameters.values()
            yield from (
                p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            )
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                return


@dataclasses.dataclass(frozen=True, kw_only=True)
class NamesItsEnv:
    """The base of a config whose `env` setting says which env to make."""

    env: str = "CartPole-v1"
    """The env: a Gymnasium id, or my_file.py:name for your own env, its class or its factory."""
    # The command line replaces this with one that applies `--env-kwargs` and `--wrapper`.
    _maker: Callable[[str], EnvMaker] = dataclasses.field(default=EnvMaker, metadata={"code": True})

    def env_maker(self) -> EnvMaker:
        """Return what makes the env."""
        return self._maker(self.env)


def _as_id(reference: str) -> str | None:
    """Return the Gymnasium id that a reference means, or None if it names an object.

    In `my_file.py:Name` and `module:Name`, the name may be an id that importing it registers.
    """
    if not sources.is_code(reference):
        return reference
    source, name = sources.split(reference)
    if hasattr(sources.load(source, again=False), name) and sources.file_of(reference):
        return None
    is_registered = any(name in (id, spec.name) for id, spec in gymnasium.registry.items())
    return name if is_registered or (name and not name.isidentifier()) else None


def _wrapper(reference: str) -> Callable[[Any], object]:
    if not sources.is_code(reference):
        raise UsageError(
            f"Write a wrapper as my_file.py:name or my.module:name, not {reference!r}."
        )
    wrap: Callable[[Any], object] = sources.find(reference, again=False)
    try:
        inspect.signature(wrap).bind(None)
    except TypeError as error:
        raise UsageTypeError(
            f"{reference} can't be called with an env alone ({error}). Name a function that "
            "takes the env and returns it wrapped."
        ) from None
    return wrap


def _takes_gymnasium(wrap: Callable[[Any], object]) -> bool:
    """Say whether it is a Gymnasium wrapper, or a function annotated as taking a Gymnasium env."""
    wrap = wrap.func if isinstance(wrap, functools.partial) else wrap
    if isinstance(wrap, type):
        return issubclass(wrap, gymnasium.Env)
    hint = next(iter(inspect.signature(wrap).parameters.values())).annotation
    if isinstance(hint, str):
        return bool(re.match(r"(gym(nasium)?\.)?Env\b", hint))
    hint = get_origin(hint) or hint
    return isinstance(hint, type) and issubclass(hint, gymnasium.Env)


def _require_env(maker: str, made: Any) -> AbstractEnv:
    if not is_env(made):
        raise UsageTypeError(f"{maker} must return an env, but it returned {made!r:.60}.")
    return as_env(made)
