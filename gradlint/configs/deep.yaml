# Adds torch.compile, the largest sizes that fit, and more seeds.
probes: all
axes: all
seeds: 3
