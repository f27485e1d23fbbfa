"""Forms of a formula whose derivatives of every order float64 can evaluate: see `regularize`."""
