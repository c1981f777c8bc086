"""A small inference engine with no weights. It runs inside the worker."""
