"""Minimizing a convex objective that may have kinks, flat directions and edges, to nearly full precision."""
