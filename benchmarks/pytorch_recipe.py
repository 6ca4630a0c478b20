"""bert-tiny with the default recipe, in transformers and PyTorch, to compare accuracy with.

python benchmarks/pytorch_recipe.py DATA [--seeds 0 1 2]
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import transformers

from bert_blocks.tasks.shared import scores
from keras_bert_blocks import read_examples

TINY = "google/bert_uncased_L-2_H-128_A-2"
EPOCHS, BATCH, RATE = 3, 32, 3e-4
tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)


def batches(data, order):
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        inputs, targets = [data.inputs[i] for i in rows], [data.targets[i] for i in rows]
        tagging = data.task == "token_classification"
        batch = tokenizer(inputs, is_split_into_words=tagging, padding=True, return_tensors="pt")
        if tagging:
            targets = [
                first_pieces(batch.word_ids(i), tags, data.labels) for i, tags in enumerate(targets)
            ]
        yield {**batch, "labels": torch.tensor(targets)}


def first_pieces(words, tags, labels):
    return [
        -100 if word in (None, before) else labels.index(tags[word])
        for before, word in zip([None, *words], words, strict=False)
    ]


def train(model, data):
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    steps = EPOCHS * math.ceil(len(data) / BATCH)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, round(steps / 10), steps)
    model.train()
    for _ in range(EPOCHS):
        for batch in batches(data, torch.randperm(len(data)).tolist()):
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@torch.no_grad()
def score(model, data):
    model.eval()
    truth, predicted = [], []
    for batch in batches(data, range(len(data))):
        truth += list(batch["labels"].numpy())
        predicted += list(model(**batch).logits.numpy())
    if data.task == "regression":
        return scores.correlations(truth, predicted)
    names = np.array(data.labels)
    pairs = [
        (y[y >= 0], logits[y >= 0].argmax(-1)) for y, logits in zip(truth, predicted, strict=True)
    ]
    return scores.entity_scores(
        *([set(scores.chunks(names[row])) for row in side] for side in zip(*pairs, strict=True))
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--seeds", type=int, nargs="+", default=[0])
arguments = parser.parse_args()
for name, kind, files in (
    ("tiny-stsb", transformers.BertForSequenceClassification, ("stsb/train.csv", "stsb/dev.csv")),
    (
        "tiny-conll",
        transformers.BertForTokenClassification,
        ("conll2003/train.txt", "conll2003/valid.txt"),
    ),
):
    training, dev = (read_examples(arguments.data / file) for file in files)
    for seed in arguments.seeds:
        torch.manual_seed(seed)
        model = kind.from_pretrained(TINY, num_labels=len(training.labels or [0]))
        train(model, training)
        print(name, f"seed {seed}", score(model, dev), flush=True)
