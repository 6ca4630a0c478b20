"""BERT and its relatives as Keras 3 layers and models."""
