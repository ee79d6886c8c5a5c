"""The command line: it parses options, runs a command, and prints. No other package prints."""
