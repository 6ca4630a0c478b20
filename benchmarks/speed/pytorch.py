"""transformers on PyTorch, with batches sorted by length and fused AdamW."""

import random

import numpy as np
import torch
import transformers
from jobs import BATCH, NEW_TOKENS, RATE, THREADS, serve, sorted_batches


def load(folder, kind=transformers.AutoModelForSequenceClassification):
    return kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def batches(tokenizer, texts, size=BATCH):
    encoded = tokenizer(texts, truncation=True)
    for rows in sorted_batches(list(map(len, encoded["input_ids"])), size):
        columns = {name: [values[row] for row in rows] for name, values in encoded.items()}
        yield rows, tokenizer.pad(columns, return_tensors="pt")


def logits_of(model, tokenizer, texts):
    # Long texts differ more in length, and run fastest in smaller batches.
    size, logits = BATCH if len(texts[0]) < 300 else 8, np.zeros((len(texts), 2), "float32")
    with torch.inference_mode():
        for rows, batch in batches(tokenizer, texts, size):
            logits[rows] = model.eval()(**batch).logits.numpy()
    return logits


def stepper(model):
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step(**batch):
        model.train()(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def predict(folder, texts, labels):
    model, tokenizer = load(folder)
    return [lambda: logits_of(model, tokenizer, texts)] * 2


def fit(folder, texts, labels):
    model, tokenizer = load(folder)
    step = stepper(model)

    def run():
        epoch = list(batches(tokenizer, texts))
        for rows, batch in random.sample(epoch, len(epoch)):
            step(**batch, labels=torch.tensor([labels[row] for row in rows]))

    return run, lambda: logits_of(model, tokenizer, texts[:32])


def pretrain(folder, texts, labels):
    model, tokenizer = load(folder, transformers.AutoModelForMaskedLM)
    step, mask = stepper(model), transformers.DataCollatorForLanguageModeling(tokenizer)

    def encode(texts):
        return tokenizer(texts, truncation=True, max_length=128, return_tensors="pt")["input_ids"]

    def run():
        for rows in encode(texts).split(BATCH):
            step(**mask(list(rows)))

    return run, lambda: model.eval()(encode(texts[:1])).logits[0, :, :9].detach().numpy()


def generate(folder, texts, labels):
    model, tokenizer = load(folder, transformers.AutoModelForCausalLM)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"

    def run():
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        with torch.inference_mode():
            ids = model.generate(**batch, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        return tokenizer.batch_decode(ids[:, -NEW_TOKENS:], clean_up_tokenization_spaces=False)

    return run, run


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    serve(globals())
