"""Each command from paths to records and files, without a terminal."""
