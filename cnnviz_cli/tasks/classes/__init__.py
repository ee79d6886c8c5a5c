"""Classifiers, which give one class or several labels."""
