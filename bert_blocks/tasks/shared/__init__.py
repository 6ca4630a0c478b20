"""What the tasks have in common: their base classes, labels, scores and reports."""
