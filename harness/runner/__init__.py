"""Turns options into a plan, runs its cases on a target, and keeps the report."""
