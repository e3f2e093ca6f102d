"""Recipes, the command line, sweeps and reports."""

__all__: list[str] = []
