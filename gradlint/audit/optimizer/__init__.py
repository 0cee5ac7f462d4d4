"""Checks an optimizer's steps."""
