"""The modules of a model, and where its weights and generators live."""
