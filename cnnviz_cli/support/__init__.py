"""What every other package leans on: errors, array types, digests, safe text and writes."""
