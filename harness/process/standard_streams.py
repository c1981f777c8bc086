"""Keeps the descriptor numbers of the standard streams occupied."""

import os


def fill_closed_streams() -> None:
    """Otherwise a file of this process would take a stream's number, and a child would lose it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
