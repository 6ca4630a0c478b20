import dataclasses
import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from bert_blocks.config.presets import PRESETS
from keras_bert_blocks import BertConfig, BertEncoder, list_presets
from tests.helpers import (
    FIXTURES,
    NEWER_LAYERS,
    TINY,
    assert_close,
    like_preset,
    tiny_model,
    to_numpy,
)
from tests.sweeps import sweep

PARAMETERS = {
    "bert-tiny": 4_385_920,
    "bert-small": 28_763_648,
    "bert-medium": 41_373_184,
    "bert-base": 109_482_240,
    "bert-large": 335_141_888,
    "albert-base": 11_683_584,
    "albert-large": 17_683_968,
    "albert-xlarge": 58_724_864,
    "albert-xxlarge": 222_595_584,
    "mobilebert": 24_581_888,
    "distilbert-base": 66_362_880,
}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_counted_parameters_match_the_published_models(preset):
    assert BertConfig.from_preset(preset).count_params() == PARAMETERS[preset]


@pytest.mark.parametrize("preset", sweep(PARAMETERS, quick=["bert-tiny", "albert-base"]))
def test_built_parameters_match_the_published_models(preset):
    with tf.Graph().as_default():  # Nothing is allocated in a graph that never runs.
        assert BertEncoder(BertConfig.from_preset(preset)).count_params() == PARAMETERS[preset]


def test_presets_point_at_their_publishers():
    owners = {
        PRESETS[name].repository.split("/")[0] for name in list_presets() if "gpt3" not in name
    }
    relatives = {"openai-community", "facebook", "xlnet"}
    assert owners == {
        "google",
        "google-bert",
        "albert",
        "FacebookAI",
        "distilbert",
        "answerdotai",
        "almanach",
        "microsoft",
        "sentence-transformers",
        *relatives,
    }


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"num_heads": 5}, ValueError, "num_heads=5, hidden_dim=768"),
        ({"num_layers": 0}, ValueError, "at least 1"),
        ({"num_layers": 2.0}, TypeError, "integer"),
        ({"dropout": 1.5}, ValueError, "below 1"),
        ({"activation": "gleu"}, ValueError, "Did you mean 'gelu'"),
        ({"sharing": "all", "num_groups": 5}, ValueError, "must divide"),
        ({"num_groups": 2}, ValueError, "share weights"),
        ({"pooler": "no"}, TypeError, "True or False"),
        ({"block": "xlnett"}, ValueError, "Did you mean 'xlnet'"),
        ({"block": "xlnet"}, ValueError, 'position_type="relative"` go together'),
        ({"block": "transformer", "bottleneck_dim": 24}, ValueError, "bottleneck_dim` go together"),
        ({"causal": True, "summary_token": "first"}, ValueError, "`causal` and `summary_token"),
        ({"bottleneck_dim": 24, "rotary_base": 100}, ValueError, '"mobilebert"` and `rotary_base`'),
        ({"head_norm": True}, ValueError, "hidden_head"),
        ({"num_layer": 2}, TypeError, "Did you mean 'num_layers'"),
    ],
)
def test_bad_fields_are_named(fields, error, message):
    with pytest.raises(error, match=message):
        BertConfig().replace(**fields)


NAMED = ("block", "summary_token", "head_activation", "pretraining")
#: Settings as format 1 spelt them, and what they meant there.
OLD_SPELLINGS = [
    ({}, "transformer first relu bert"),
    ({"position_type": "relative"}, "xlnet last tanh bert"),
    ({"position_type": "relative", "family": "xlnet"}, "xlnet last tanh xlnet"),
    ({"bottleneck_dim": 24, "family": "mobilebert"}, "mobilebert first relu bert"),
    ({"causal": True}, "transformer last tanh bert"),
    ({"num_decoder_layers": 2, "family": "bart"}, "transformer last tanh roberta"),
    ({"family": "albert"}, "transformer first relu albert"),
    ({"family": "distilbert"}, "transformer first relu roberta"),
]


@given(st.sampled_from(OLD_SPELLINGS), st.sampled_from(OLD_SPELLINGS))
def test_old_spellings_mean_the_same_whatever_config_they_change(start, end):
    source, (fields, meaning) = BertConfig(**start[0]), end
    changes = {name: getattr(BertConfig, name) for name in start[0]} | fields
    reloaded = BertConfig(**json.loads(json.dumps(dataclasses.asdict(source))))
    for config in (
        BertConfig(**fields),
        source.replace(**changes),
        reloaded.replace(**changes),
        dataclasses.replace(source, **changes),
        BertConfig(**dataclasses.asdict(source) | changes),
    ):
        assert [getattr(config, name) for name in NAMED] == meaning.split()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format_*/*.keras")), ids=lambda p: p.stem)
def test_what_a_release_recorded_of_a_config_is_still_recorded(path):
    """A training checkpoint resumes only if each entry of its record has not changed."""
    objects = []
    with zipfile.ZipFile(path) as archive:
        json.loads(archive.read("config.json"), object_hook=lambda x: objects.append(x) or x)
    recorded = next(each for each in objects if "vocabulary_size" in each)
    assert recorded.items() <= BertConfig(**recorded).to_dict().items()


def test_a_named_summary_token_is_read_and_survives_changes_and_copying():
    model = tiny_model("encoder", summary_token="last", pooler=False)
    inputs = {"token_ids": np.array([[2, 7, 3, 0]]), "padding_mask": np.array([[1, 1, 1, 0]])}
    outputs = to_numpy(model.encoder(inputs))
    assert_close(outputs["pooled_output"], outputs["sequence_output"][:, 2], 0)
    copy = BertEncoder.from_config(json.loads(json.dumps(model.encoder.get_config())))
    assert copy.config.replace(num_layers=4).summary_token == "last"


def test_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        BertConfig().num_layers = 3


def test_zero_dropout_turns_off_all_but_what_is_given():
    config = BertConfig(attention_dropout=0.2, head_dropout=0.3).replace(
        dropout=0, head_dropout=0.5
    )
    assert (config.dropout, config.attention_dropout, config.head_dropout) == (0, None, 0.5)


@pytest.mark.parametrize(
    "overrides",
    [
        {"sharing": "attention", "num_groups": 2, "num_layers": 4, "position_type": "sinusoidal"},
        {"sharing": "feed_forward", "embedding_dim": 4, "pre_norm": True},
        {"bottleneck_dim": 4, "num_feed_forwards": 3, "embedding_dim": 6},
        {"num_decoder_layers": 3, "pre_norm": True},
        {"position_type": "relative", "sharing": "all"},
        *map(like_preset, NEWER_LAYERS),
    ],
)
def test_counting_without_building(overrides):
    config = TINY.replace(**overrides)
    assert config.count_params() == BertEncoder(config).count_params()


@pytest.mark.parametrize(
    ("preset", "count"),
    [("gpt2", 124_439_808), ("bart-base", 139_420_416), ("xlnet-base", 116_718_336)],
)
def test_the_relatives_have_their_published_sizes(preset, count):
    assert BertConfig.from_preset(preset).count_params() == count


def test_gpt3_sizes_are_near_the_papers():
    paper = {
        "small": 0.125,
        "medium": 0.35,
        "large": 0.76,
        "xl": 1.3,
        "2.7b": 2.7,
        "6.7b": 6.7,
        "13b": 13,
        "175b": 175,
    }
    found = {name: BertConfig.from_preset(f"gpt3-{name}").count_params() / 1e9 for name in paper}
    assert found == pytest.approx(paper, rel=0.02)
