"""Takes what hooks write to TensorBoard, JSON Lines and trackers."""
