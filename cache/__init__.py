"""Fingerprints, and the content-addressed store of objects and records. Knows nothing of Ray or datasets."""
