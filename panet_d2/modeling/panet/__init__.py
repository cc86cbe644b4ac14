"""PANet's ROI heads."""
