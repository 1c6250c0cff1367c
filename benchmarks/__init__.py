"""Speed and memory, as ratios to ordinary training within one run. Start with `python -m benchmarks --help`."""
