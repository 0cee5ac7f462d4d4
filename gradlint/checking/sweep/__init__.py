"""`check(sweep=...)`: the scan's axes, applied to a function of the user's own from one example of its inputs."""
