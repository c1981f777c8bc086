"""Scenario files, model geometry, and their expansion into cases."""
