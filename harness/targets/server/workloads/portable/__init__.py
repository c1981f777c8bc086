"""Code that is copied into reproduce.py, so it uses only the standard library of Python 3.9."""
