"""The built-in probes, in the order in which they are listed."""

from gradlint.probes import embedding, grad_scaler, layer_norm, roi_align, sync_batch_norm

PROBES = [
    roi_align.RoiAlign,
    embedding.Embedding,
    embedding.EmbeddingBag,
    sync_batch_norm.SyncBatchNorm,
    layer_norm.LayerNorm,
    grad_scaler.GradScaler,
]
