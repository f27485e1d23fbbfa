"""Schemes against the flow: see `compare`."""
