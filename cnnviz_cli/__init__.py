"""See what a convolutional network sees."""

__version__ = "0.2.0"
