"""Writes the saved files that later versions must still open: `python -m tests.make_fixtures`.

Run it once for each new format version. Files of a released version are never written again.
"""

import json
import tempfile
import zipfile

import keras
import numpy as np

from keras_bert_blocks.models.task_model import FORMAT_VERSION
from tests.helpers import ALL_TASKS, FIXTURES, examples, tiny_model
from tests.models.test_saving import PAIRS
from tests.training.test_resume import Crash, fit


def save_compressed(model, path):
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/model.keras")
        with (
            zipfile.ZipFile(f"{scratch}/model.keras") as plain,
            zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as small,
        ):
            for name in plain.namelist():
                small.writestr(name, plain.read(name))


def main():
    folder = FIXTURES / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    outputs = {}
    for task in ALL_TASKS:
        albert = (
            {"sharing": "all", "embedding_dim": 4} if task == "masked_lm" else {"num_layers": 1}
        )
        model = tiny_model(task, hidden_dim=8, intermediate_dim=8, **albert)
        if task == "classification":  # So that one file holds an optimizer's state.
            model.fit(*examples(task), verbose=0)
        save_compressed(model, folder / f"{task}.keras")
        outputs[task] = np.ravel(keras.tree.flatten(model(model.tokenizer(PAIRS)))[0])[:8].tolist()
    (folder / "outputs.json").write_text(json.dumps(outputs))
    try:
        fit(checkpoint_dir=folder / "training", callbacks=[Crash(7)])
    except KeyboardInterrupt:
        print(f"Wrote {folder}")


if __name__ == "__main__":
    main()
