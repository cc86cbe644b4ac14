"""Predicting on files, and writing what was found."""
