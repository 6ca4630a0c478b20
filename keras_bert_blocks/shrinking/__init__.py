"""Pruning, distillation and training through rounding."""
