"""The saved state of each public class, and the migration of pickles that have no version."""
