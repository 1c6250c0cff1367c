"""Samples, micro-batches, loaders, and their transport from workers."""
