"""Formulas: reading, differentiating, inverting and rewriting them. Nothing here is compiled."""
