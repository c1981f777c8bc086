"""Builds requests, sends them as a trace, and checks what the server returns."""
