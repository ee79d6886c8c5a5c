"""Runs a model over many pictures: reading them, workers, batches and progress."""
