"""Each command's options, declared once for the command line, Python and the settings file.

Nothing here imports NumPy, so that `--help` stays instant.
"""
