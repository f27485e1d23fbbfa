"""The Bregman divergence, for reading and for computing: see `divergence`."""
