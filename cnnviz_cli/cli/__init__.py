"""Options in, one workflow call, results out. The only package that prints."""
