"""Noise that partly cancels between steps (Choquette-Choo et al., arXiv 2306.08153).

With `b` bands the noise is `M⁻¹ z`, for independent Gaussian `z` and a lower-triangular Toeplitz `M` with `b` bands.
Releasing `g + M⁻¹ z` is the same as releasing `M g + z`, in which one step's gradient touches the next `b` rows alone,
with a total weight of at most 1. A unit has one chance to be drawn in every `b` steps, so its turns never overlap, and
`n` steps cost what `ceil(n / b)` ordinary ones do at `b` times the rate.
"""
