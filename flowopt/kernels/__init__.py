"""From expressions to a graph to cached machine code, and how compiled code is put together."""
