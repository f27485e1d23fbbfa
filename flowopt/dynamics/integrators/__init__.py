"""Integrating a `System`, in SciPy or in compiled code: see `integrate`."""
