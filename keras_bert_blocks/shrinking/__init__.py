"""Pruning, distillation and training through rounding."""

from keras_bert_blocks.shrinking import transfer_set as lessons  # noqa: F401  # OLDNAME
