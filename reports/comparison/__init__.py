"""Compares saved runs."""
