import io

import numpy as np
import pytest

from keras_bert_blocks import plot_attention, plot_confusion_matrix, plot_history
from tests.helpers import assert_close, tiny_model


def texts(items):
    return [item.get_text() for item in items]


def test_attention_shows_the_chosen_heads_weights():
    model = tiny_model()
    axes = plot_attention(model, "good film", layer=0, head=1).axes[0]
    scores = model.encoder(model.tokenizer("good film"), return_attention_scores=True)
    assert_close(np.array(axes.images[0].get_array()), scores["attention_scores"][0][0, 1])
    assert texts(axes.get_xticklabels()) == ["[CLS]", "good", "film", "[SEP]"]
    with pytest.raises(ValueError, match="`head` must be from 0 to 1"):
        plot_attention(model, "good", head=2)


def test_history_puts_sparse_validation_at_its_epochs():
    loss, f1 = plot_history({"val_f1": [0.5, 0.6], "loss": [4, 3, 2, 1], "val_loss": [5, 6]}).axes
    assert [line.get_xydata().tolist() for line in loss.lines] == [
        [[1, 4], [2, 3], [3, 2], [4, 1]],
        [[2, 5], [4, 6]],
    ]
    assert f1.get_title() == "f1"


def test_confusion_matrix_keeps_labels_as_text():
    figure = plot_confusion_matrix([[3, 1], [0, 0]], [r"$\nosuchcommand$", "b"])
    figure.savefig(io.BytesIO())  # This would fail if the label were read as a formula.
    assert texts(figure.axes[0].texts) == ["3", "1", "0", "0"]
    assert figure.axes[0].images[0].get_array().tolist() == [[0.75, 0.25], [0, 0]]
