"""Resolving the config, the data, the starting weights and the hardware into one plan."""
