"""The step rules, one in each file. Each measures a property that a sound training step has, between its ops."""
