"""The callback that reports per-sample gradients of ordinary training."""
