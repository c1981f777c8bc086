"""In-memory files with no path. The kernel frees each when its last descriptor is closed."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create_anonymous_file(name: str, size: int = 0) -> int:
    """Returns the descriptor of a new file of `size` bytes. `name` appears only in /proc."""
    # Portable builds of Python, such as uv's, have no os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    os.ftruncate(descriptor, size)
    return descriptor
