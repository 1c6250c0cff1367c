"""Keeping each sample's gradient, and the model's state, free of the other samples."""
