"""The series of a modified equation, from a tableau to a formula."""
