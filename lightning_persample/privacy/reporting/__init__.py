"""The guarantee in words."""
