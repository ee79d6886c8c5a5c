"""`cnnviz audit`."""
