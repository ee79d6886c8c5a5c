"""Describing a network of any framework: its graph proposes, and running it decides."""
