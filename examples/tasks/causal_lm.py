"""Adapts DistilGPT2 to film reviews, and has it write some. The data is model-written."""

from pathlib import Path

import keras

from keras_bert_blocks import build_bert, read_examples

keras.utils.set_random_seed(0)
texts = read_examples(Path(__file__).parents[1] / "reviews.csv").inputs
model = build_bert("distilgpt2", task="causal_lm")
model.fit(texts, verbose=0)

prompts = ["A warm and funny", "The plot"]
for prompt, text in zip(prompts, model.generate(prompts, 20, top_p=0.9, seed=1), strict=True):
    print(prompt + text)
