"""Finds what a model's predictions depend on, by taping its forward pass and differentiating a rerun of that."""
