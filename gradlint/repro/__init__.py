"""Writes a script that shows a finding and needs only torch."""
