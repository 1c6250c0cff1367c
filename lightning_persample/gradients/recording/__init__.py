"""Running the training code on a made-up sample, to learn which operators it calls."""
