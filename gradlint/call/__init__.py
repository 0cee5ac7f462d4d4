"""A call that can run again with one thing changed, and the declarations that a probe builds one from."""
