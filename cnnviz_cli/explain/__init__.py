"""What each command computes, as functions over arrays and a Probe."""
