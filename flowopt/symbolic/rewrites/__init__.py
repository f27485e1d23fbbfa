"""`stabilize` and its passes. Each keeps the exact value of an expression and changes how it rounds."""
