"""The maths of `cnnviz audit`, on arrays alone."""
