"""What stock torch is known to get wrong: the kinds of finding, how far each was measured to go, and the labels."""
