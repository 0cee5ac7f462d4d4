# Every differentiable op in PyTorch's OpInfo database, on its own samples.
ops: all
axes: [values, forward_mode, second_order]
