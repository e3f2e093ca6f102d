"""Deriving seeds, and keeping the global generators as they were."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np


class Stream(IntEnum):
    """What a derived seed is for. Changing a value changes every seeded result."""

    AGENT = 0
    NESTED = 1
    LANE = 2
    WRAPPER = 3
    SPACE = 4
    WEIGHTS = 5
    POLICY = 6
    TRAJECTORY = 7
    LEARNER = 8
    SEAT = 9
    EPISODE = 10
    GLOBALS = 11


def derive(seed: int, stream: Stream, *key: int) -> int:
    """A seed that is independent of `seed` and of every other stream and key."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *key))
    return int(sequence.generate_state(1)[0])


def fresh() -> int:
    """A seed from the operating system's entropy."""
    return int(np.random.SeedSequence().generate_state(1)[0])


def restart(generators: Iterable[Any], seed: int) -> None:
    """Seed each of NumPy's, Python's or torch's generators in place, and each differently."""
    for rng in generators:
        seed = (seed * 48_271 + 1) % (1 << 32)
        if isinstance(bits := getattr(rng, "bit_generator", rng), np.random.BitGenerator):
            bits.state = type(bits)(seed).state
        else:
            getattr(rng, "manual_seed", rng.seed)(seed)


def global_generators() -> dict[str, object]:
    """The generators themselves, which a SciPy distribution, for one, holds."""
    python: Any = random.random
    found = {"python": python.__self__, "numpy": np.random.mtrand._rand}
    return found | (
        {"torch": torch.default_generator} if (torch := sys.modules.get("torch")) else {}
    )


def global_state() -> dict[str, Any]:
    """The state of Python's, NumPy's and, if it is imported, torch's global generators."""
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def set_global_state(state: dict[str, Any]) -> None:
    """Put back what `global_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state_all(state["cuda"])


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's global generators. Do it only inside `globals_kept`."""
    own = derive(seed, Stream.GLOBALS)
    random.seed(own)
    np.random.seed(own)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(own)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(own)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the global generators as the block found them."""
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)
