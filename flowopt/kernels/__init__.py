"""From an expression to Numba source to a cached kernel, and how compiled code is put together."""
