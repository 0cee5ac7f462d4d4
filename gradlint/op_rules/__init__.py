"""Every table that is keyed by an op. Probes, `check` and the audit all read the same ones."""
