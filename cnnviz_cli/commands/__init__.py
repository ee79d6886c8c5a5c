"""Each command, from pictures to records and files."""
