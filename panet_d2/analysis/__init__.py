"""Measurements. They return records and leave printing to the command."""
