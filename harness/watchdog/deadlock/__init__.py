"""Proves a deadlock from the system calls in which threads sleep."""
