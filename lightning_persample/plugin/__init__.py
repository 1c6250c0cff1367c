"""Where Lightning meets the engine and DP-SGD: the two callbacks, the strategy and the loaders."""
