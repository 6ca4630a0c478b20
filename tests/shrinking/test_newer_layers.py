"""Students of the families whose layers differ from BERT's."""

import numpy as np
import pytest

from keras_bert_blocks import export_tflite, make_student, shrink
from tests.export.tflite.common import wide_model
from tests.helpers import NEWER_LAYERS, assert_close, examples, like_preset, tiny_model
from tests.sweeps import sweep

TEXTS, TARGETS = examples("classification", 60)


def states(model):
    return model.encoder(model.tokenizer(TEXTS))["sequence_output"].numpy()


@pytest.mark.parametrize("preset", sweep(NEWER_LAYERS, quick=["modernbert-base"]))
def test_heads_and_units_that_say_nothing_are_cut_without_harm(preset):
    teacher = tiny_model(**like_preset(preset))
    for block in teacher.encoder.transformer.blocks:  # The first head, and the first 16 units.
        for dense, count in [
            (block.attention.output_dense, 8),
            (block.feed_forward.output_dense, 16),
        ]:
            dense.kernel.assign(
                dense.kernel
                * (np.arange(dense.kernel.shape[0]) >= count)[:, None].astype("float32")
            )
    student = make_student(teacher, [0, 1], texts=TEXTS, num_heads=1, intermediate_dim=16)
    real = teacher.tokenizer(TEXTS)["padding_mask"] > 0
    assert_close(states(student)[real], states(teacher)[real], 1e-3)


def test_layers_stay_local_or_global_and_the_first_stays_first():
    teacher = tiny_model(**like_preset("modernbert-base"), num_layers=4)
    blocks = make_student(teacher, [0, 3, 2]).encoder.transformer.blocks
    assert [block.attention_window for block in blocks] == [None, None, 2]
    with pytest.raises(ValueError, match="must have 0 first"):
        make_student(teacher, [1, 2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("preset", NEWER_LAYERS)
def test_a_shrunk_file_fits_its_budget_and_holds_the_students_weights(tmp_path, preset):
    shape = {"num_layers": 2, "hidden_dim": 256, "num_heads": 8, "initializer_range": 0.03}
    teacher = wide_model("classification", **like_preset(preset) | shape)
    small = shrink(teacher, TEXTS, TARGETS, megabytes=0.25, steps=1, verbose=0)
    assert small.config.hidden_dim < 256
    report = export_tflite(small, tmp_path / "m.tflite")
    assert 215_000 < report.size_bytes <= 250_000
    assert report.largest_difference < 0.02
