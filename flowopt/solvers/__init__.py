"""Compiled roots, linear solves and projections, built on kernels."""
