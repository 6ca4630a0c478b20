"""Finds every topic that a restaurant review mentions. The data is model-written."""

import keras

from keras_bert_blocks import build_bert

keras.utils.set_random_seed(0)
reviews = {
    "The soup was delicious.": ["food"],
    "Our waiter was rude.": ["service"],
    "Far too expensive.": ["price"],
    "Cheap and tasty noodles.": ["food", "price"],
    "Friendly staff and fresh bread.": ["food", "service"],
    "A huge bill and a slow waiter.": ["price", "service"],
    "We went on a Tuesday.": [],
}
model = build_bert("bert-tiny", task="multi_label", labels=["food", "price", "service"])
model.fit(list(reviews) * 16, list(reviews.values()) * 16, batch_size=8, epochs=6, verbose=0)
print(sorted(model.classify("Tasty soup, but too expensive.").labels))
