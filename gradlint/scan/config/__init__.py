"""Turns a YAML file and command-line options into cases."""
