"""What large steps do: `stability` and `bifurcation`."""
