"""Generates request traces that are aimed at the limits of a target."""
