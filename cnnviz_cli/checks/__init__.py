"""What an audit asks of a model and its pictures. `table` lists the checks, one file each."""
