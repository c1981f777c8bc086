"""Searches for request traces that hang a target, crash it, or make its output wrong."""
