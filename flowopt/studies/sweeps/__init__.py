"""A function over a grid, on many workers: see `sweep`."""
