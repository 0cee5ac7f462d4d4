# Every installed probe, under every axis that needs no compiler.
probes: all
axes: eager
