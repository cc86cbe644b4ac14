"""Datasets: reading, checking and feeding them to a model."""
