"""The graph of operations behind a dataset. Each is written once, and runs at once or as a stream of blocks."""
