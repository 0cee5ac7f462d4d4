"""Writes a script that shows a finding with torch alone, and runs it before it is handed over. It imports no torch."""
