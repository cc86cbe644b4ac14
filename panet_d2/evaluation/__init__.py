"""Scoring a model or a results file on labelled data."""
