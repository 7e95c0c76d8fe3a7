"""Cached steps: their keys, how they run on blocks, and how their results become a dataset."""
