"""Pictures with their truth, from class folders, a table or memory. Start at `reading`."""
