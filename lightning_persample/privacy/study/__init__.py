"""One privacy budget for everything that a study releases: statistics, fits, validation, metrics and tuning."""
