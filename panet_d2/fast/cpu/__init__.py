"""Operators that are faster than torch's and detectron2's on a CPU."""
