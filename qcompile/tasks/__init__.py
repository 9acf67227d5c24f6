"""What a model is for: each task has its own loss, scores and output."""
