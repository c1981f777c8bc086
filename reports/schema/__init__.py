"""The saved report format."""
