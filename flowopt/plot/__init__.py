"""Pictures. Each function takes `ax=` and returns what it drew on."""
