"""Running the training code on one sample at a time, and putting back whatever it changes."""
