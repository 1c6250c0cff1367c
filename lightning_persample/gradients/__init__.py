"""Per-sample gradients in plain torch: a recorded step that is replayed under vmap, and the loop."""
