"""The one loop under every scheme (`driver`), and the steps that it can take."""
