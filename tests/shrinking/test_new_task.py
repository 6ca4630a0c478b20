"""A task that shrinking and checkpoints do not know works from the facts that it declares."""

import keras
import numpy as np
import pytest

from bert_blocks.tasks.shared.whole_text import WholeTextTask
from keras_bert_blocks import build_bert, shrink
from keras_bert_blocks.models.whole_text import WholeTextModel
from tests.helpers import assert_close, examples
from tests.shrinking.common import BUDGET, wide_model

TEXTS = examples("regression", 24)[0]


class CountingTask(WholeTextTask):
    name = "counting"

    def target_array(self, targets):
        return np.array(targets, "float32")[:, None]


class Counter(WholeTextModel):
    task_class = CountingTask
    label_use = "unused"

    def default_loss(self):
        return keras.losses.MeanAbsoluteError()


@pytest.mark.filterwarnings("ignore:Shrinking cost")
@pytest.mark.slow
def test_it_is_saved_and_shrunk(tmp_path):
    base = wide_model("encoder")
    model = Counter(base.encoder, tokenizer=base.tokenizer)
    model.save_pretrained(tmp_path)
    loaded, inputs = build_bert(tmp_path, task="auto"), model.tokenizer(TEXTS)
    assert loaded.task == "regression"  # transformers knows it as that.
    assert_close(loaded(inputs), model(inputs))

    counts = [text.count("very") for text in TEXTS]
    small = shrink(model, TEXTS, counts, megabytes=BUDGET, steps=1, verbose=0)
    assert isinstance(small, Counter)
    assert small.count_params() < model.count_params()
    # After a single step it still resembles its teacher, as an unrelated network would not.
    assert np.corrcoef(*(m(m.tokenizer(TEXTS))[:, 0] for m in (model, small)))[0, 1] > 0.5
