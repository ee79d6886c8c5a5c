"""The survey, which describes a network of any framework: its layers, heads and pixel scaling.

Each fact is first guessed from the network's graph, and then tested by running the network.
"""
