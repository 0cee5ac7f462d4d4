"""Drop-in ops on the fixed kernels, with the signatures of torch's and torchvision's own."""

from gradlint.fixes.embedding import embedding, embedding_bag
from gradlint.fixes.grad_scaler import non_finite_check_and_unscale_, update_scale_
from gradlint.fixes.layer_norm import layer_norm
from gradlint.fixes.roi_align import roi_align
from gradlint.fixes.sync_batch_norm import SyncBatchNorm, convert_sync_batchnorm

__all__ = [
    "SyncBatchNorm",
    "convert_sync_batchnorm",
    "embedding",
    "embedding_bag",
    "layer_norm",
    "non_finite_check_and_unscale_",
    "roi_align",
    "update_scale_",
]
