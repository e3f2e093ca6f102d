"""Loaders that turn logs and benchmark files into a `Dataset`."""
