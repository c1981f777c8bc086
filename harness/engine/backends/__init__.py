"""External attention kernels in our engine. docs/backends.md describes the interface."""
