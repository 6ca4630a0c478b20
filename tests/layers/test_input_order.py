"""A list of inputs in another library's order is read rightly or refused. On any backend."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import BertEmbeddings
from tests.helpers import assert_close, tiny_model

IDS = np.array([[2, 7, 8, 3, 9, 10, 3], [2, 11, 3, 12, 3, 0, 0]], "int32")
SEGMENTS = np.array([[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0]], "int32")
MASK = (IDS > 0).astype("int32")
NAMED = {"token_ids": IDS, "padding_mask": MASK, "segment_ids": SEGMENTS}
REFUSAL = r"\[token_ids, padding_mask, segment_ids\], but the second looks like segment ids"
on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="traces a TensorFlow graph"
)


@pytest.fixture(scope="module")
def takers():
    """Everything that takes a list, as functions that give one tensor."""
    model, embeddings = tiny_model(num_layers=1), BertEmbeddings(20, 8)
    return {
        "embeddings": embeddings,
        "encoder": lambda inputs: model.encoder(inputs)["pooled_output"],
        "model": model,
    }


def functional(layer, names):
    inputs = [keras.Input((None,), dtype="int32", name=name) for name in names]
    return keras.Model(inputs, layer(inputs))


@pytest.mark.parametrize(
    ("taker", "names", "roles"),
    [
        ("embeddings", "input_ids token_type_ids attention_mask", "token segment padding"),
        ("embeddings", "Input-Token Input-Segment Input-Masked", "token segment padding"),
        ("embeddings", "input_word_ids input_mask input_type_ids", "token padding segment"),
        ("embeddings", "input_mask input_type_ids input_word_ids", "padding segment token"),
        ("embeddings", "attentionMask inputIds segmentIds2", "padding token segment"),
        ("embeddings", "masked_ids real_tokens others", "token padding segment"),
        ("encoder", "token_ids segment_ids padding_mask", "token segment padding"),
        ("model", "token_ids segment_ids padding_mask", "token segment padding"),
    ],
)
def test_named_inputs_are_read_by_their_names(takers, taker, names, roles):
    arrays = {"token": IDS, "padding": MASK, "segment": SEGMENTS}
    model = functional(takers[taker], names.split())
    assert_close(model([arrays[role] for role in roles.split()]), takers[taker](NAMED))


@pytest.mark.parametrize("name", ["segment_ids", "token_type_ids", "Input-Segment"])
def test_tokens_and_named_segments_are_read_rightly_with_a_word_about_padding(takers, name):
    with pytest.warns(UserWarning, match="padding is read as text"):
        model = functional(takers["encoder"], [None, name])
    expected = takers["encoder"]({"token_ids": IDS, "segment_ids": SEGMENTS})
    assert_close(model([IDS, SEGMENTS]), expected)


def test_the_names_still_count_after_saving(takers, tmp_path):
    functional(takers["embeddings"], ["ids", "segments", "mask"]).save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_close(loaded([IDS, SEGMENTS, MASK]), takers["embeddings"](NAMED))


WRONG_LISTS = {
    "pairs": [IDS, SEGMENTS],
    "single texts": [IDS, 0 * SEGMENTS],
    "no padding": [IDS[:1], SEGMENTS[:1]],
    "mask last": [IDS, SEGMENTS, MASK],
    "mask first": [MASK, IDS, SEGMENTS],
}


@pytest.mark.parametrize("taker", ["embeddings", "encoder", "model"])
@pytest.mark.parametrize("case", WRONG_LISTS)
def test_arrays_in_another_order_are_refused(takers, taker, case):
    with pytest.raises(ValueError, match=REFUSAL):
        takers[taker](WRONG_LISTS[case])


LEFT_PADDED = np.array([[1, 1, 2, 7, 3], [1, 2, 8, 9, 3]], "int32")  # Here id 1 is padding.
RIGHT_LISTS = [[IDS, MASK], [LEFT_PADDED, (LEFT_PADDED > 1).astype("int32")], [0 * IDS, 0 * MASK]]


@pytest.mark.parametrize("taker", ["embeddings", "encoder", "model"])
def test_the_documented_order_works_with_padding_on_either_side(takers, taker):
    for ids, mask in RIGHT_LISTS:
        expected = takers[taker]({"token_ids": ids, "padding_mask": mask})
        assert_close(takers[taker]([ids, mask]), expected, 0)


@on_tensorflow
def test_a_graph_with_unnamed_inputs_checks_each_batch(takers):
    import tensorflow as tf

    model = functional(takers["encoder"], [None, None])
    graph = tf.function(lambda *x: model(list(x)), [tf.TensorSpec((None, None), "int32")] * 2)
    for ids, mask in RIGHT_LISTS:
        assert_close(graph(ids, mask), takers["encoder"]({"token_ids": ids, "padding_mask": mask}))
    for wrong in WRONG_LISTS.values():
        with pytest.raises(tf.errors.InvalidArgumentError, match=REFUSAL):
            graph(*wrong[:2])


def test_a_stock_fit_on_unnamed_inputs_is_stopped(takers):
    model = functional(takers["embeddings"], [None, None])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit([IDS, MASK], np.zeros((2, 7, 8)), verbose=0)
    with pytest.raises(Exception, match=REFUSAL):  # Each backend wraps it in an error of its own.
        model.fit([IDS, SEGMENTS], np.zeros((2, 7, 8)), verbose=0)


@on_tensorflow
@pytest.mark.slow
def test_the_check_in_a_graph_does_not_hinder_exports(takers, tmp_path):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    model = functional(takers["encoder"], [None, None])
    model.export(tmp_path / "saved", verbose=False)
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    run = Interpreter(model_content=content).get_signature_runner()
    (outputs,) = run(
        **dict(zip(sorted(run.get_input_details()), [IDS, MASK], strict=True))
    ).values()
    assert_close(outputs, model([IDS, MASK]))
