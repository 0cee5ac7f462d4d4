"""From a config to a report: plans the cases and runs them in worker processes."""
