"""The flow, the schemes and their trajectories."""
