"""The errors and the warning that flowopt raises."""


class FormulaError(ValueError):
    """A formula cannot be read, or does not define what it was given for."""


class DomainError(ValueError):
    """A point lies outside the domain of a formula, or outside the range of its gradient."""


class RunWarning(UserWarning):
    """A run broke down. Its trajectory says where and why."""


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for a result that would not fit in memory."""
