"""Making masks for a dataset that has only boxes."""
