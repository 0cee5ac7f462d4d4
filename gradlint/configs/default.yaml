# Every installed probe, under every axis that needs no compiler, at the cases that catch the most for their time.
probes: all
axes: eager
cases: chosen
