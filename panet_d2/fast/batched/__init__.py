"""Faster and Mask R-CNN's logic on a whole batch at once, padded and masked.

No shape here depends on a tensor's values, so a GPU is never waited for, and it all compiles.
N counts images, G the slots for an image's objects, and R those for its regions.
"""
