"""The figures of docs/pretraining.md: `python benchmarks/pretraining.py DATA [NAME ...]`."""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_bert_blocks as blocks
from keras_bert_blocks.training.data_source import Columns

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def next_sentence(data: Path, scratch: Path) -> str:
    import torch
    import transformers

    model = blocks.build_bert("bert-base", task="pretraining")
    theirs = transformers.BertForPreTraining.from_pretrained("google-bert/bert-base-uncased")
    stream = blocks.pretraining_dataset(data / "wikitext2/valid.txt", model).example_stream
    pairs = random.sample([s for s in stream.sequences(0) if s.label >= 0], 128)
    ours, reference = [], []
    for pair in pairs:
        tokens = model.tokenizer.pad([pair.tokens])
        ids, segments = (torch.tensor(tokens[name]).long() for name in ("token_ids", "segment_ids"))
        with torch.no_grad():
            reference.append(
                theirs(ids, token_type_ids=segments).seq_relationship_logits[0].numpy()
            )
        ours.append(model.predict(tokens, verbose=0)["sentence_logits"][0])
    labels, (found, expected) = [pair.label for pair in pairs], np.argmax([ours, reference], -1)
    return (
        f"accuracy {np.mean(found == labels):.3f}, transformers {np.mean(expected == labels):.3f}, "
        f"same answer on {np.sum(found == expected)} of {len(pairs)}, "
        f"logits within {np.abs(np.subtract(ours, reference)).max():.1g}"
    )


def split_articles(data: Path, scratch: Path) -> tuple[Path, Path]:
    """Every tenth article is held out."""
    articles = re.split(r"\n \n = [^=\n]+ = \n \n", (data / "wikitext2/valid.txt").read_text())
    train, held_out = scratch / "train.txt", scratch / "held_out.txt"
    train.write_text("\n\n".join(text for n, text in enumerate(articles) if n % 10 != 5))
    held_out.write_text("\n\n".join(articles[5::10]))
    return train, held_out


def from_scratch(data: Path, scratch: Path) -> str:
    """The unigram model is scored on the same targets."""
    train, held_out = split_articles(data, scratch)
    start = time.perf_counter()
    tokenizer = blocks.Tokenizer.train(train, kind="unigram", vocabulary_size=4000)
    size = {"num_layers": 2, "hidden_dim": 128, "num_heads": 2, "intermediate_dim": 512}
    model = blocks.build_bert(
        "albert-base", task="pretraining", pretrained=False, tokenizer=tokenizer,
        vocabulary_size=4000, **size,
    )  # fmt: skip
    model.fit(blocks.pretraining_dataset(train, model, sequence_length=64), epochs=20, verbose=0)
    minutes = (time.perf_counter() - start) / 60
    test = blocks.pretraining_dataset(held_out, model, sequence_length=64)
    logs = model.evaluate(test, verbose=0, return_dict=True)
    ids = next(tokenizer.split([train.read_text()]))[0].token_ids
    counts = np.bincount(ids, minlength=4000) + 1.0
    counts[tokenizer.special_token_ids] = 0  # They are never targets.
    targets = np.concatenate([example.targets for example in test.example_stream.examples(0)])
    unigram = -np.log(counts[targets] / counts.sum()).mean()
    return f"held-out loss {logs['token_loss']:.2f}, unigram {unigram:.2f}, {minutes:.1f} minutes"


def replaced_tokens(data: Path, scratch: Path) -> str:
    """Guessing is the loss of a discriminator that knows only the share of replaced tokens."""
    train, held_out = split_articles(data, scratch)
    tokenizer = blocks.Tokenizer.train(train, vocabulary_size=2000)
    model = blocks.build_bert(
        "bert-tiny", task="pretraining", replaced_tokens=True, pretrained=False,
        tokenizer=tokenizer, vocabulary_size=2000,
    )  # fmt: skip
    test = blocks.pretraining_dataset(held_out, model, sequence_length=32)
    model.fit(blocks.pretraining_dataset(train, model, sequence_length=32), epochs=3, verbose=0)
    logs = model.evaluate(test, verbose=0, return_dict=True)
    batches = model.trainer.batcher(model.data_source, "evaluate", Columns(test), None).one_pass()
    batches = (
        global_batch.rows.collate(global_batch.indices, global_batch) for global_batch in batches
    )
    labels = [np.array(model(b.x)["is_replaced"])[b.mask["is_replaced"]] for b in batches]
    share = np.concatenate(labels).mean()
    guessing = -share * np.log(share) - (1 - share) * np.log(1 - share)
    return (
        f"held-out generator loss {logs['token_loss']:.2f}, uniform {np.log(2000):.2f}; "
        f"discriminator loss {logs['replaced_loss']:.3f}, guessing {guessing:.3f}"
    )


def adapt(data: Path, scratch: Path) -> str:
    model = blocks.build_bert("bert-tiny", task="pretraining", sentence_task=None)
    for name in ("train", "dev"):
        (scratch / name).write_text(
            "\n".join(blocks.read_examples(data / f"sst2/{name}.tsv").inputs)
        )
    train, dev = (
        blocks.pretraining_dataset(scratch / n, model, documents="lines") for n in ("train", "dev")
    )
    before = model.evaluate(dev, verbose=0, return_dict=True)["loss"]
    after = model.fit(train, epochs=3, validation_data=dev, verbose=0).history["val_loss"][-1]
    return f"held-out loss {before:.2f} before and {after:.2f} after"


def distil(data: Path, scratch: Path) -> str:
    train, dev = (blocks.read_examples(data / f"sst2/{name}.tsv") for name in ("train", "dev"))
    teacher = blocks.build_bert(TEACHER, task="auto")
    texts = list(train.inputs)
    for words in map(str.split, train.inputs * 3):
        start = random.randrange(len(words))
        texts.append(" ".join(words[start : start + random.randint(2, 10)]))
    answers = list(teacher.predict(texts, verbose=0))
    teacher.infer = lambda rows: answers  # Every seed has the same texts, so it reads them once.
    truth, scores = [int(label) for label in dev.targets], {"labels alone": [], "distilled": []}
    for seed in range(3):
        for name, found in scores.items():
            keras.utils.set_random_seed(seed)
            student = blocks.build_bert("bert-tiny", task="classification", labels=teacher.labels)
            if name == "distilled":
                blocks.Distiller(teacher, student).fit(texts, epochs=3, verbose=0)
            else:
                student.fit(train.inputs, list(map(int, train.targets)), epochs=3, verbose=0)
            found.append(round(student.report(dev.inputs, truth)["accuracy"], 4))
    path = scratch / "student.tflite"
    report = blocks.export_tflite(student, path, quantization="int8", sample_texts=texts[:256])
    exported = blocks.load_tflite(path).report(dev.inputs, truth)["accuracy"]
    means = ", ".join(f"{name} {found} mean {np.mean(found):.3f}" for name, found in scores.items())
    return f"{means}; the last in int8: {report.size_bytes / 1e6:.1f} MB, {exported:.3f}"


def pipeline(data: Path, scratch: Path) -> str:
    model = blocks.build_bert("bert-tiny", task="pretraining")
    path = repeated(data, scratch, 10)
    rates = {}
    for masking in ("token", "ngram"):
        start = time.perf_counter()
        count = sum(1 for _ in blocks.pretraining_dataset(path, model, masking=masking))
        rates[masking] = count / (time.perf_counter() - start)
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.time())
    )
    model.fit(
        blocks.pretraining_dataset(path, model), steps_per_epoch=60, callbacks=[clock], verbose=0
    )
    eaten = 50 / (ends[-1] - ends[-51])
    made = ", ".join(f"{name} {rate:.0f} ({rate / eaten:.1f}x)" for name, rate in rates.items())
    return f"batches a second: bert-tiny takes {eaten:.1f}; the pipeline gives {made}"


def memory(data: Path, scratch: Path) -> str:
    """Reads one whole epoch of each corpus, in a process of its own."""
    figures = []
    for megabytes in (50, 500):
        command = [sys.executable, __file__, repeated(data, scratch, megabytes), "read_all"]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        figures.append(f"{megabytes} MB corpus: {output.partition(': ')[2].strip()}")
    return "; ".join(figures)


def read_all(path: Path, scratch: Path) -> str:
    dataset = blocks.pretraining_dataset(path, blocks.build_bert("bert-tiny", task="pretraining"))
    count = sum(1 for _ in dataset)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return f"peak {peak / 1024:.0f} MB, {count} batches"


def repeated(data: Path, scratch: Path, megabytes: int) -> Path:
    text = (data / "wikitext2/valid.txt").read_bytes()
    with (scratch / "large.txt").open("wb") as file:
        file.writelines([text] * round(megabytes * 1e6 / len(text)))
    return scratch / "large.txt"


if __name__ == "__main__":
    names = ["next_sentence", "from_scratch", "adapt", "distil", "pipeline", "memory"]
    names.append("replaced_tokens")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The .* head on")
    for name in arguments.names:
        keras.utils.set_random_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {globals()[name](arguments.data, Path(folder))}", flush=True)
