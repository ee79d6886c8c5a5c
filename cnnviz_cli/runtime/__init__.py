"""The Probe, and the two ways of running the programs behind it."""
