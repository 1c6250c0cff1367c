"""Compact ways to hold per-sample gradients."""
