"""Saving, comparing and rendering reports. Nothing here imports torch, and renderers only read records."""
