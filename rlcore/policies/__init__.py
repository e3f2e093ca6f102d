"""Policies, explorers, `Agent`, and the stores of experience that it learns from."""

from rlcore.policies.random_policy import RandomPolicy

__all__ = ["RandomPolicy"]
