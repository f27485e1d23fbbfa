"""Potentials, metrics, objectives, constraints and problems."""
