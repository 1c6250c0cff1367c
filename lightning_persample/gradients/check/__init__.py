"""Finding out whether the graph method is right for a model."""
