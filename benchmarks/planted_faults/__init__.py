"""Plants model-written faults in the cases of a scan, and chooses the default profile's cases by what they catch."""
