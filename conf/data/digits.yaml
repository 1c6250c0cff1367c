_target_: lightning_persample.recipes.Digits
batch_size: 256
split_seed: 0
num_workers: 0
