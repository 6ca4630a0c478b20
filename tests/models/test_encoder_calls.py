"""The ways in which people call an encoder, and the way back from one to a task's model."""

import keras
import numpy as np
import pytest

from keras_bert_blocks import DistributedModel, build_bert, create_optimizer
from tests.helpers import XLNET, assert_close, tiny_model, tiny_tokenizer, to_numpy

TOKENS = tiny_tokenizer()(["the film was good", "dull"], ["who ?", "ann lives in rome"][::-1])
IDS, MASK, SEGMENTS = (TOKENS[name] for name in ("token_ids", "padding_mask", "segment_ids"))


@pytest.fixture(scope="module")
def base():
    return tiny_model("encoder", num_layers=1, dropout=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda encoder: encoder(**TOKENS),
        lambda encoder: encoder(IDS, MASK, SEGMENTS),
        lambda encoder: encoder([IDS, MASK], segment_ids=SEGMENTS, position_ids=None),
        lambda encoder: encoder(IDS, attention_mask=MASK, token_type_ids=SEGMENTS),
        lambda encoder: encoder(input_ids=IDS, input_mask=MASK, segment_ids=SEGMENTS),
        lambda encoder: encoder(
            {"input_word_ids": IDS, "input_mask": MASK, "input_type_ids": SEGMENTS}
        ),
    ],
)
def test_every_spelling_gives_the_same_vectors(call, base):
    assert_close(call(base.encoder), base.encoder(TOKENS), 0)


def test_an_input_given_twice_is_refused(base):
    with pytest.raises(ValueError, match="'padding_mask' twice"):
        base.encoder(TOKENS, input_mask=MASK)


def test_segments_in_the_masks_place_are_refused_beside_a_keyword_too(base):
    segments = np.broadcast_to(np.arange(IDS.shape[1]) > 3, IDS.shape).astype("int32")
    square = np.ones((*IDS.shape, IDS.shape[1]), bool)
    with pytest.raises(ValueError, match="padding_mask"):
        base.encoder([IDS, segments], attention_mask=square)


@pytest.mark.parametrize("overrides", [{}, XLNET])
def test_under_prefix_attention_a_token_reads_nothing_after_itself_but_the_prefix(overrides):
    encoder = tiny_model("encoder", num_layers=2, **overrides).encoder
    ids, places = IDS[:1, :6], np.arange(6)
    mask = ((places[None] < 3) | (places[None] <= places[:, None]))[None]
    whole = to_numpy(encoder(ids, attention_mask=mask)["sequence_output"])
    assert_close(whole[:, :3], encoder(ids[:, :3])["sequence_output"])
    cut = encoder(input_ids=ids[:, :5], attention_mask=mask[:, :5, :5], input_mask=MASK[:1, :5])
    assert_close(whole[:, :5], cut["sequence_output"])
    assert abs(whole - to_numpy(encoder(ids)["sequence_output"])).max() > 0.01


def test_more_leading_axes_are_kept_with_the_mask(base):
    choices = {name: np.stack([x, x[::-1], x], axis=1) for name, x in TOKENS.items()}
    inputs = {name: keras.Input((3, None), dtype="int32", name=name) for name in TOKENS}
    found = keras.Model(inputs, base.encoder(**inputs))(choices)
    expected = to_numpy(base.encoder(TOKENS))
    assert_close(found, {name: np.stack([x, x[::-1], x], 1) for name, x in expected.items()})
    assert_close(base.encoder(list(choices.values())), found)
    masked = keras.layers.Lambda(lambda x, mask: mask, output_shape=lambda shape: shape[:-1])
    assert np.array_equal(masked(base.encoder(choices)["sequence_output"]), choices["padding_mask"])
    with pytest.raises(ValueError, match=r"call `model\.encoder`"):
        base(choices)


def mean_model(cls, encoder):
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in TOKENS}
    mean = keras.layers.GlobalAveragePooling1D(name="mean")(encoder(**inputs)["sequence_output"])
    return cls(inputs, keras.layers.Dense(1, name="score")(mean))


@pytest.mark.slow
def test_an_ignored_pooler_gives_no_warning_and_training_keeps_the_mask(recwarn):
    encoder = tiny_model("encoder", num_layers=1, dropout=0).encoder
    model, before = mean_model(keras.Model, encoder), encoder.pooler.get_weights()
    assert_close(model(TOKENS, training=True), model(TOKENS))
    model.compile("adam", "mse")
    model.fit(TOKENS, np.ones(2), verbose=0)
    assert not [each for each in recwarn if "Gradients do not exist" in str(each.message)]
    assert_close(encoder.pooler.get_weights(), before, 0)


def test_an_encoder_is_a_source_with_its_weights_and_its_tokenizer(base):
    model = build_bert(base.encoder, task="classification", labels=2)
    assert model.encoder is not base.encoder
    assert_close(model.encoder(TOKENS), base.encoder(TOKENS), 0)
    assert_close(model.tokenizer(["a good film"]), base.tokenizer(["a good film"]), 0)


def test_a_distributed_model_can_be_taken_apart_like_a_functional_one(base):
    model, twin = (mean_model(cls, base.encoder) for cls in (DistributedModel, keras.Model))
    assert [layer.name for layer in model.layers] == [layer.name for layer in twin.layers]
    assert [x.name for x in model.inputs] == [x.name for x in twin.inputs]
    assert model.outputs == [model.output]
    means = keras.Model(model.input, model.get_layer("mean").output)(TOKENS)
    assert_close(model.layers[-1](means), model(TOKENS))


def test_use_ema_ends_on_the_average():
    x = keras.Input((1,))
    model, seen = DistributedModel(x, keras.layers.Dense(1, use_bias=False)(x)), []
    model.compile(create_optimizer(0.1, use_ema=True, ema_momentum=0.5), "mse")
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(model.get_weights()[0])
    )
    model.fit(np.ones((3, 1)), np.full(3, 9.0), batch_size=1, verbose=0, callbacks=[note])
    assert_close(model.get_weights(), [seen[0] / 4 + seen[1] / 4 + seen[2] / 2])
