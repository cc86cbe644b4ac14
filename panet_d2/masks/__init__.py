"""Masks as RLE, polygons and rectangles, without full-size bitmaps."""
