"""The closed-form inverse of a gradient: found by rules, and used only once it has been verified."""
