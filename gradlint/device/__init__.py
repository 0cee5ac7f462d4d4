"""All that differs by backend: discovery, flags, generators and memory."""
