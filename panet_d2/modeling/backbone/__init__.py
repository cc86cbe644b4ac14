"""Necks and backbones."""
