# Every case of every axis, with torch.compile and the largest sizes that fit, on more seeds.
probes: all
axes: all
seeds: 3
