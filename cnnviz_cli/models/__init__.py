"""Models as plain data: where they come from, their layers, inputs and classes."""
