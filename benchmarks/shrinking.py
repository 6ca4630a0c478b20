"""Shrinks teachers, and scores their text-in files in LiteRT on the dev data.

    python benchmarks/shrinking.py DATA [NAME:MEGABYTES ...] [--teachers FOLDER] [--dtype POLICY]

`NAME:bert-tiny` trains that preset instead, and scores it in int8. Teachers that need training are
kept in FOLDER for the next run. Each result is a line of JSON.
"""

import argparse
import json
import re
import tempfile
import time
import warnings
from pathlib import Path

import keras
import numpy as np
from automatic import FILES, NONE_LABELS, read, score
from tflite_text import runner

from keras_bert_blocks import build_bert, export_tflite, load_tflite, read_examples, shrink

PUBLISHED = {
    "conll": "dslim/bert-base-NER",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
RUNS = ["banking:3", "banking:1.5", "banking-10:3", "snips:3", "conll:10", "sst2:10", "xquad:8"]
FEW_EXAMPLES = ["snips-10", "snips-70", "assistant", "hint3", "hint3-none"]
RUNS += [*(f"{name}:3" for name in FEW_EXAMPLES), "banking:bert-tiny"]
SCORES = ("accuracy", "intent_accuracy", "slot_f1", "f1")
SCORES += ("in_scope_accuracy", "accuracy_at_best_threshold", "rejected")
UNSEEN_ARTICLES = 10  # Of XQuAD's 48. Neither their questions nor their passages are trained on.
UNSEEN_QUESTIONS = 5  # Of the other articles, one question in this many is not trained on.


def teacher_for(name, train, arguments):
    if name in PUBLISHED:
        return build_bert(PUBLISHED[name], task="auto", dtype=arguments.dtype)
    if not (path := arguments.teachers / f"{name}.keras").exists():
        options = {"none_label": NONE_LABELS[name]} if name in NONE_LABELS else {}
        model = build_bert("minilm", task=train.task, labels=train.labels, **options)
        model.fit(train, epochs="auto", verbose=0)
        model.save(path)
    return build_bert(path, task="auto", dtype=arguments.dtype)


def timed_shrink(teacher, data, megabytes, path):
    keras.utils.set_random_seed(0)
    start, cpu_start = time.perf_counter(), time.process_time()
    small = shrink(teacher, data, megabytes=megabytes, verbose=0)
    figures = {
        "minutes": (time.perf_counter() - start) / 60,
        "cpu_minutes": (time.process_time() - cpu_start) / 60,
    }
    size = export_tflite(small, path, quantization="int4", inputs="text").size_bytes
    fields = ("num_layers", "hidden_dim", "num_heads", "intermediate_dim", "vocabulary_size")
    return small, figures | {"megabytes": size / 1e6} | {
        n: getattr(small.config, n) for n in fields
    }


def speed_up(teacher, path, texts):
    """The int8 teacher's time over the student's, from bytes to scores, taken in turns."""
    large = path.with_name("teacher.tflite")
    size = export_tflite(
        teacher, large, quantization="int8", inputs="text", sample_texts=texts
    ).size_bytes
    runs, times = [runner(large), runner(path)], [[], []]
    for _ in range(5):
        for run, taken in zip(runs, times, strict=True):
            start = time.process_time()
            for text in texts:
                run(text=text)
            taken.append((time.process_time() - start) / len(texts) * 1000)
    before, after = np.median(times, axis=1)
    return {"teacher_megabytes": size / 1e6, "teacher_ms": before, "ms": after}


def labelled(name, megabytes, arguments, path):
    train, dev = read(name, arguments.data)
    teacher = teacher_for(name, train, arguments)
    if name == "sst2":  # The file has numbers for the checkpoint's names.
        for data in (train, dev):
            data.targets[:] = [teacher.labels[int(target)] for target in data.targets]
    figures = timed_shrink(teacher, train, megabytes, path)[1]
    file = load_tflite(path)
    for prefix, model in {"teacher_": teacher, "": file}.items():
        found = score(model, name, arguments.data) if name in FEW_EXAMPLES else model.report(dev)
        figures |= {prefix + k: v for k, v in found.items() if k in SCORES}
    if name.startswith("banking"):
        strange = (arguments.data / "banking77/out_of_scope.txt").read_text().splitlines()
        figures["kept"] = np.mean([r.familiarity >= 0.05 for r in file.classify(dev.inputs)])
        figures["rejected"] = np.mean([r.familiarity < 0.05 for r in file.classify(strange)])
        figures |= speed_up(teacher, path, dev.inputs[::10])
    return figures


def unshrunk(name, preset, arguments, path):
    train, dev = (read_examples(arguments.data / file) for file in FILES[name])
    keras.utils.set_random_seed(0)
    model = build_bert(preset, task=train.task, labels=train.labels)
    model.fit(train, epochs="auto", verbose=0)
    report = export_tflite(model, path, quantization="int8", inputs="text", sample_texts=train)
    scores = {k: v for k, v in load_tflite(path).report(dev).items() if k in SCORES}
    return {"megabytes": report.size_bytes / 1e6, **scores}


def measure(name, size, *settings):
    if size[0].isalpha():
        return size, unshrunk(name, size, *settings)
    if name == "xquad":
        return "shrink", multilingual(float(size), *settings)
    return "shrink", labelled(name, float(size), *settings)


def multilingual(megabytes, arguments, path):
    train, dev = [], {}
    for language in ("en", "zh"):
        articles = json.loads((arguments.data / f"xquad/{language}.json").read_text())["data"]
        seen, unseen = (
            [paragraph for article in part for paragraph in article["paragraphs"]]
            for part in (articles[UNSEEN_ARTICLES:], articles[:UNSEEN_ARTICLES])
        )
        questions = [qa["question"] for paragraph in seen for qa in paragraph["qas"]]
        dev[f"{language}_same_articles"] = held = questions[::UNSEEN_QUESTIONS]
        train += [question for question in questions if question not in held]
        train += [part for paragraph in seen for part in split_sentences(paragraph["context"])]
        dev[f"{language}_new_articles"] = [qa["question"] for each in unseen for qa in each["qas"]]
    teacher = build_bert("minilm-multilingual", task="embedding", dtype=arguments.dtype)
    figures = timed_shrink(teacher, train, megabytes, path)[1]
    for name, questions in dev.items():
        vectors = [model.embed(questions) for model in (teacher, load_tflite(path))]
        theirs, ours = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in vectors)
        figures[f"cosine_{name}"] = np.mean(np.sum(theirs * ours, axis=1))
    return figures


def split_sentences(passage):
    return [part for part in re.split(r"(?<=[.?!] )|(?<=[。？！])", passage) if part.strip()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--teachers", type=Path, default=Path("saved_models"))
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The .* head on")
    for name, budget in (run.split(":") for run in arguments.runs):
        with tempfile.TemporaryDirectory() as folder:
            kind, figures = measure(name, budget, arguments, Path(folder, "small.tflite"))
        rounded = {key: round(float(value), 4) for key, value in figures.items()}
        print(json.dumps({"name": kind, "data": name, **rounded}), flush=True)
