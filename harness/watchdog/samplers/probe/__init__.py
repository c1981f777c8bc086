"""Reads what the probe publishes inside a server, and derives findings from it."""
