"""Comparing runs, and describing data."""
