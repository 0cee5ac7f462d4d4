"""Every patch of torch that the audit installs."""
