"""Saves, compares and renders reports. Nothing here imports torch."""
