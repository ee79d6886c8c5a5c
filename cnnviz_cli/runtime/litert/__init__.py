"""LiteRT programs: only ever a faster copy of the live model."""
