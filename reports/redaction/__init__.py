"""Removes secrets, prompts and host identities from text."""
