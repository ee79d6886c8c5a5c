"""The audit's checks, each with its maths and its edit of the pictures."""
