"""Start, watch and stop other processes."""
