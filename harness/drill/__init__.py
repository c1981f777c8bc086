"""Verifies the watchdog on this machine: it diagnoses each reproduction and passes each control."""
