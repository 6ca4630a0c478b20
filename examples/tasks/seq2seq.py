"""Summarizes a model-written news item."""

from keras_bert_blocks import build_bert

ARTICLE = (
    "The town's old stone bridge reopened on Friday after eight months of repairs. Floods last "
    "spring had washed out two of its piers, and drivers faced a detour of twelve miles. The "
    "council said that the work came in under budget, and a cycle lane will be added next year."
)

model = build_bert("facebook/bart-large-cnn", task="seq2seq")
print(model.generate(ARTICLE, max_new_tokens=30, min_new_tokens=10))
