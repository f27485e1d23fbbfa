"""Expressions in high precision, as the truth for tests."""

from flowopt.symbolic.evaluate import Evaluator


def evaluate_precisely(expression, values, digits=50):
    """An expression in mpmath: one number, or an object array. Values may be floats or mpmath numbers.

    Further arithmetic on the result keeps `digits` digits, whatever mpmath's global precision is.
    """
    return Evaluator(values, digits)(expression)
