"""Starts, reads and terminates operating-system processes."""
