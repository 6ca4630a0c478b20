"""Ranks passages with a published cross-encoder, then tunes it. The data is model-written."""

from keras_bert_blocks import build_bert

question = "How long should I boil an egg?"
passages = ["Hens lay most in summer.", "Seven minutes of boiling gives a firm egg."]
pairs = [(question, passage) for passage in passages]

model = build_bert("cross-encoder/ms-marco-MiniLM-L6-v2", task="regression")
print(passages[model.predict(pairs, verbose=0).argmax()])

model.fit(pairs, [-8.0, 8.0], verbose=0)
print(model.report(pairs, [-8.0, 8.0]))
