"""The report format, the run directory, and everything rendered from them."""
