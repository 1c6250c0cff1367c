"""A model's modules and state: what they are, and how to see and undo writes to them."""
