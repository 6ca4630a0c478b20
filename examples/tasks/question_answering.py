"""Answers with a published reader, then tunes it on an answer. The data is model-written."""

from keras_bert_blocks import build_bert

context = "The harbour bridge was finished in 1932. It took eight years and 53,000 tonnes of steel."
model = build_bert("distilbert/distilbert-base-cased-distilled-squad", task="auto")
for answer in model.answer(["When was the bridge finished?", "How long did it take?"], context):
    print(answer.text, answer.start, answer.end)

pairs = [("What is the bridge made of?", context), ("Who painted it?", context)]
answers = [{"text": "steel", "start": context.index("steel")}, None]  # None: it is not in the text.
model.encoder.freeze(5)
model.fit(pairs, answers, verbose=0)
print(model.report(pairs, answers))
