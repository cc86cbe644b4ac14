"""Models side by side on one validation set."""
