"""Samples a target from outside, diagnoses the samples, and collects evidence."""
