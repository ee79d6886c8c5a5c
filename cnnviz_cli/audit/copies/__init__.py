"""Finds pictures that are copies of one another, even after an edit."""
