"""Drawing results and writing them safely."""
