"""Publishes the state of vLLM or SGLang to shared memory, where stallscope reads it.

This package runs in the server's own Python (3.10 or later). It imports only the standard library,
starts no thread, takes no lock, and records neither text nor token ids.
"""
