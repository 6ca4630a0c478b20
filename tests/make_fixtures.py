"""Writes the saved files that later versions must still open: `python -m tests.make_fixtures`.

Run it once for each new format version. Files of a released version are never written again.
"""

import json
import tempfile
import zipfile

from keras_bert_blocks import build_bert, export_tflite
from keras_bert_blocks.models.task_model import FORMAT_VERSION
from tests.helpers import FIXTURES, examples, tiny_model
from tests.test_format_4 import classified, parsed, tagged


def save_compressed(model, path):
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/model.keras")
        with (
            zipfile.ZipFile(f"{scratch}/model.keras") as plain,
            zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as small,
        ):
            for name in plain.namelist():
                small.writestr(name, plain.read(name))


def save_assistant(folder):
    """It has a table of codes, a none label, a threshold and a synonym."""
    settings = {"token_codes": 4, "refined_tokens": 9, "none_label": "other"}
    model = tiny_model("intent_slots", num_layers=1, synonyms={"paris": "Paris"}, **settings)
    model.threshold = 0.3
    save_compressed(model, folder / "assistant.keras")
    (folder / "assistant.json").write_text(json.dumps(parsed(model)) + "\n")


def main():
    folder = FIXTURES / f"format_{FORMAT_VERSION}"
    folder.mkdir()
    trained = tiny_model(num_layers=1, pooling="mean")
    trained.compile(learning_rate=0.01)
    held_out = examples("classification", 100, seed=1)
    trained.fit(*examples("classification", 32), validation_data=held_out, epochs="auto", verbose=0)
    classifier = build_bert(trained, task="auto")  # A copy has no optimizer's state to store.
    save_compressed(classifier, folder / "classifier.keras")
    classifier.save_pretrained(folder / "classifier")
    export_tflite(classifier, folder / "classifier.tflite", inputs="text")
    save_assistant(folder)
    tagger = tiny_model("token_classification", num_layers=1, max_length=16)
    export_tflite(tagger, folder / "tagger.tflite", inputs="text")
    outputs = {"classified": classified(classifier), "tagged": tagged(tagger)}
    (folder / "outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    main()
