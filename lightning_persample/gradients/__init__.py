"""Per-sample gradients in plain torch: the graph method, the loop, and the check between them."""
