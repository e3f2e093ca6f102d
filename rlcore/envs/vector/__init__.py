"""Vectorised envs: `VectorEnv`, and the backends that step its lanes."""
