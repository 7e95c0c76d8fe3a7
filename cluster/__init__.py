"""Runs tasks, on Ray or in this process. Knows nothing of what a transform means."""
