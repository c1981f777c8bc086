"""One adapter for each kind of server."""
