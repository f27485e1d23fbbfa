"""Gradient flows, mirror descent and natural gradient descent, compiled from a formula."""

from flowopt.errors import DomainError, FormulaError, RunWarning

__all__ = ["DomainError", "FormulaError", "RunWarning"]
