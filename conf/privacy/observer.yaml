# Ordinary training, with statistics of the per-sample gradients. Not private.
_target_: lightning_persample.PerSampleGradients
every_n_steps: null
