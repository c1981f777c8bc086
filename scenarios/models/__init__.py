"""Attention geometry: presets and model configs."""
