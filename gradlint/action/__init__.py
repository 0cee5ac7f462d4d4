"""From a finding to action: when it starts, whether it is known, and a script that shows it. Nothing imports torch."""
