"""Tokenizing with TensorFlow ops. Only `layer` imports without TensorFlow and tensorflow-text."""

from keras_bert_blocks.text.graph.layer import TokenizerLayer

__all__ = ["TokenizerLayer"]
