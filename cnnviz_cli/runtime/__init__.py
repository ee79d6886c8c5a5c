"""The Probe, and the runtimes behind it."""
