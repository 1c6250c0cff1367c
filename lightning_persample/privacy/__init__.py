"""DP-SGD without Lightning. `_step.py` is the algorithm, and each other file is one of its parts."""
