"""From a model and images to detections."""
