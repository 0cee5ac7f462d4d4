"""`check`: from a user's function to a Call, and to a sweep of them."""
