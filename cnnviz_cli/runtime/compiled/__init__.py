"""LiteRT programs and their cache."""
