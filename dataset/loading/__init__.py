"""Feeding a training loop: one order for all ranks, read ahead, and resumable."""
