# The founding probes, at the params that show their known faults.
probes:
  roi_align:
  embedding:
  embedding_bag:
  sync_batch_norm:
  layer_norm:
  grad_scaler:
