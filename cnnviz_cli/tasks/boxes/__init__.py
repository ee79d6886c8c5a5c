"""Detectors, which give boxes."""
