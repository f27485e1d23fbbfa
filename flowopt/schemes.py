"""The catalogue of schemes, each written as a rule."""

from flowopt.dynamics.catalogue import accelerated, adam, heavy_ball, langevin, nesterov, optimistic

__all__ = ["accelerated", "adam", "heavy_ball", "langevin", "nesterov", "optimistic"]
