"""One TFLite file that holds a model, its tokenizer and its labels."""
