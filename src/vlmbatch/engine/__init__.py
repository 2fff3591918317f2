"""Continuous batching. The engine knows tokens and tensors, and no files, tasks or model families."""
