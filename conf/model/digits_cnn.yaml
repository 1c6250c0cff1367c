_target_: lightning_persample.recipes.DigitsCNN
channels: 8
lr: 0.7
