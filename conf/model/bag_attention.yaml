_target_: lightning_persample.recipes.BagAttention
width: 16
lr: 0.02
