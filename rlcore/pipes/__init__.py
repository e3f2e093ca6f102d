"""Agents as pipelines of small steps, each an iterable that reads the one before it."""

from rlcore.pipes.base import AgentBase, AgentHead, Pipe, traverse
from rlcore.pipes.policy import PipelinePolicy
from rlcore.pipes.runners import (
    NumpyConverter,
    SimpleModelRunner,
    StepFieldSelector,
    StepModelFeeder,
)
from rlcore.pipes.selectors import ArgMaxer, EpsilonSelector, ExplorerSelector, LegalActionMasker
from rlcore.pipes.step import SimpleStep

__all__ = [
    "AgentBase",
    "AgentHead",
    "ArgMaxer",
    "EpsilonSelector",
    "ExplorerSelector",
    "LegalActionMasker",
    "NumpyConverter",
    "Pipe",
    "PipelinePolicy",
    "SimpleModelRunner",
    "SimpleStep",
    "StepFieldSelector",
    "StepModelFeeder",
    "traverse",
]
