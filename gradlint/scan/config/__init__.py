"""From a YAML file and command-line options to cases."""
