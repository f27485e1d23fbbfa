"""The constants in the guarantees: see `moduli`."""
