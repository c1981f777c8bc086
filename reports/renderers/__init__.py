"""Renders the saved report."""
