"""One TFLite file that holds a model, its tokenizer and its labels."""

from bert_blocks.runtime.loading import load_tflite
from keras_bert_blocks.export.tflite.exporting import TFLiteReport, export_tflite

__all__ = ["TFLiteReport", "export_tflite", "load_tflite"]
