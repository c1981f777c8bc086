"""Shared memory in which kernels record their progress."""
