"""From text or SymPy to a `Formula`: see `reader`."""
