"""The graph method: per-sample gradients from one pass over a micro-batch's autograd graph."""
