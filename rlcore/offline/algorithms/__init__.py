"""Offline algorithms, each built as `Name(dataset, seed=None, **settings)`."""
