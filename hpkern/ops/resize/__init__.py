"""The best class of resized scores, without the resized scores."""
