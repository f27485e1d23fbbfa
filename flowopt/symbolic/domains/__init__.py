"""Where a formula is defined (`domain`), and where a potential is strictly convex (`convexity`)."""
