"""Models as files that run without detectron2."""
