# Ordinary training.
{}
