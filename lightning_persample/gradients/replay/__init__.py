"""Running recorded operators on real samples, each by itself, under vmap."""
