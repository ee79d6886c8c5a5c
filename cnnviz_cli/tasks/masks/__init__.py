"""Segmenters: what their output means, and how it is scored against masks."""
