"""Plans the cases of a config and runs them in worker processes. `api.scan` is the entry point."""
