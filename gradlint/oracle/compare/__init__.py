"""Holds one tensor of the real run against the reference."""
