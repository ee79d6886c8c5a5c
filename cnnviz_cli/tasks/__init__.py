"""What each kind of output means: how it is decoded, and what in it can be explained."""
