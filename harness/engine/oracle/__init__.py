"""Checks the engine's attention output."""
