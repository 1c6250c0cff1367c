"""Showing from the flow of data, and not from its values, that no sample's loss depends on another sample."""
