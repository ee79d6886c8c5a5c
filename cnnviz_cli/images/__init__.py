"""Finding, decoding and fitting pictures."""
