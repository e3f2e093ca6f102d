"""Noticing an env whose `reset(seed=None)` draws a new seed from the system."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from rlcore._persist.values import Kind, Place, walk

_DEPTH, _WIDTH = 3, 64


def generators_in(layers: Sequence[object]) -> dict[int, object]:
    """The generators that the layers of an env hold near their surface, by id."""
    # A space is not entered: it makes its generator on first use, and no episode is drawn from it.
    places = (place for layer in layers for place in walk(layer, _is_near_the_surface))
    return {id(place.value): place.value for place in places if place.kind is Kind.GENERATOR}


def _is_near_the_surface(place: Place) -> bool:
    is_small = isinstance(place.value, dict | list | tuple) and len(place.value) <= _WIDTH
    return place.depth < _DEPTH and (is_small or place.kind is Kind.OBJECT)


def is_unseeded(generator: object) -> bool:
    """Whether a generator may have had its seed from the system. Python's own don't tell."""
    if isinstance(generator, np.random.Generator):
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
        return isinstance(entropy, int) and entropy >= 2**64  # The system gives 128 bits.
    if isinstance(generator, np.random.RandomState):
        return getattr(generator, "_bit_generator").seed_seq is not None  # noqa: B009
    return isinstance(generator, random.Random)
