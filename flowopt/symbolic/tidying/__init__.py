"""Shorter forms of an expression: `tidy`, and the rules behind it."""
