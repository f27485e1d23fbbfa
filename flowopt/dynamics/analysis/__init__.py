"""What theory says of a scheme's error: modified equations, the leading term and the spread."""
