"""What is kept on disk: records, output files, baselines and stored scores."""
