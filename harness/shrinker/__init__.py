"""Reduces a failing case to its shortest length or smallest trace, and varies its settings."""
