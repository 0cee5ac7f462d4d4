"""All that differs by backend. `backends.py` is the table, and the other files ask torch and the device's module."""
