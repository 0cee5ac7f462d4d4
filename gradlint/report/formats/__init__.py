"""One file for each output format. A format only reads records."""
