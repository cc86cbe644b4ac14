"""Layers and functions on tensors. Nothing here reads a config."""
