"""The optimizer recipe, the train step, strategies, checkpoints and metrics."""
