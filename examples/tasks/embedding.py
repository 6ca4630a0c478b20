"""Searches by meaning, then tunes the embedder on pairs that match. The data is model-written."""

from keras_bert_blocks import build_bert

matches = {
    "I forgot my password.": "Reset your login details.",
    "Where is my parcel?": "Track a delivery.",
    "I want my money back.": "Request a refund.",
}
pages = list(matches.values())
model = build_bert("sentence-transformers/all-MiniLM-L6-v2", task="embedding")
model.fit(list(matches.items()), epochs=2, verbose=0)

similarities = model.embed(pages) @ model.embed("My package has not arrived.")
print(pages[similarities.argmax()])
