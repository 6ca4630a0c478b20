"""Builds an assistant with MiniLM, shrinks it to a 3 MB TFLite file, and gives that file raw text.

Without a file of yours, it learns from assistant.csv, a dozen rows for each intent, and is tried on
assistant_messages.csv, which it has not seen. Both are model-written and model-labelled.
"""

import argparse
import dataclasses
import os
import random
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads this when it is imported.

# On some processors it also prints notices while it loads, whatever the level.
stderr = os.dup(2)
with Path(os.devnull).open("w") as nowhere:
    os.dup2(nowhere.fileno(), 2)
try:
    import keras

    from keras_bert_blocks import (
        build_bert,
        export_saved_model,
        export_tflite,
        load_tflite,
        read_examples,
        shrink,
    )
finally:
    os.dup2(stderr, 2)

SAMPLE = Path(__file__).parent / "assistant.csv"
NEW_MESSAGES = Path(__file__).parent / "assistant_messages.csv"
ENOUGH_TO_SPARE = 500  # With fewer rows, the model needs every one.


def some_rows(data, numbers: list[int]):
    inputs, targets = ([column[n] for n in numbers] for column in (data.inputs, data.targets))
    return dataclasses.replace(data, inputs=inputs, targets=targets)


def read(arguments: argparse.Namespace):
    """Returns the examples to learn from, and those to try the model on, if there are any."""
    data = read_examples(arguments.file)
    if data.task != "intent_slots":
        data = read_examples(arguments.file, task="classification")
    if data.targets is None or len(data) < 5:
        raise ValueError(f"{arguments.file} needs a label column and at least five rows.")
    order = random.sample(range(len(data)), len(data))
    if arguments.test:
        return some_rows(data, order[: arguments.limit]), read_examples(
            arguments.test, task=data.task
        )
    spared = len(data) // 10 if len(data) >= ENOUGH_TO_SPARE else 0
    return some_rows(data, order[spared:][: arguments.limit]), some_rows(data, order[:spared])


def show_scores(name: str, model, test) -> None:
    if len(test):
        report = model.report(test)
        figures = [key for key in ("accuracy", "intent_accuracy", "slot_f1") if key in report]
        scores = ", ".join(f"{key} {report[key]:.2f}" for key in figures)
        print(f"{name} on {len(test)} new messages: {scores}")


def show_answers(file, texts: list) -> None:
    has_slots = file.task == "intent_slots"
    for text, result in zip(
        texts, (file.parse if has_slots else file.classify)(texts), strict=True
    ):
        answer = result.label if result.accepted else "none of these"
        if has_slots and result.accepted:
            answer += "".join(f", {slot.label}={slot.value}" for slot in result.entities)
        print(f"{text} -> {answer}")


def main(arguments: argparse.Namespace) -> None:
    keras.utils.set_random_seed(0)
    if arguments.file is None:
        arguments.file, arguments.test, arguments.none_label = (
            SAMPLE,
            arguments.test or NEW_MESSAGES,
            "other",
        )
    data, test = read(arguments)
    print(f"Training on {len(data)} examples, which takes some minutes.", flush=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .* head on")  # It is about to be trained.
        model = build_bert(
            arguments.model,
            task=data.task,
            labels=data.labels,
            none_label=arguments.none_label or data.none_label,
            max_length=128,
        )
    model.fit(data, epochs="auto", verbose=2)
    show_scores("The model", model, test)
    print("For a server, wrote", export_saved_model(model, arguments.output / "quickstart"))

    print(f"Shrinking to {arguments.megabytes:g} MB, which takes some minutes.", flush=True)
    with warnings.catch_warnings(record=True) as verdicts:
        small = shrink(model, data, megabytes=arguments.megabytes, verbose=0)
    for verdict in verdicts:  # Such as what shrinking has cost.
        print(verdict.message)
    path = arguments.output / "quickstart.tflite"
    print(export_tflite(small, path, sample_texts=data.inputs[:32]))
    file = load_tflite(path)
    show_scores("The file", file, test)
    show_answers(file, (test.inputs or data.inputs)[:3])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="texts and labels. Mark slots as [Rome](city)")
    parser.add_argument("--test", help="a file of other messages, to try the model on")
    parser.add_argument("--none-label", help="the label of the examples to turn away")
    parser.add_argument("--model", default="minilm", help="default: minilm")
    parser.add_argument("--megabytes", type=float, default=3, help="the file's size (default: 3)")
    parser.add_argument("--limit", type=int, default=2000, help="most rows to use (default: 2000)")
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    try:
        main(parser.parse_args())
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
