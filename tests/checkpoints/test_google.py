"""Google's TensorFlow 1 checkpoints, written here from transformers' models, and tf_model.h5."""

import json
import re
import shutil
from pathlib import Path

import h5py
import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers

from keras_bert_blocks import Tokenizer, build_bert
from tests.helpers import VOCABULARY, assert_close

#: Written by transformers 4.46's TensorFlow classes, each with its own outputs for `IDS`.
H5_FOLDERS = Path(__file__).with_name("tf_model_h5")
IDS = np.array([[2, 7, 9, 11, 3]])
SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "initializer_range": 0.7,  # Large enough that the two forms of GELU differ.
    "hidden_act": "gelu_new",
}
#: From PyTorch's names to Google's, in order, after the dots have become slashes.
RENAMED = {
    r"^albert/": "bert/",
    r"albert_layer_groups/(\d+)/albert_layers/0": r"transformer/group_\1/inner_group_0",
    r"_0/attention/(query|key|value)": r"_0/attention_1/self/\1",
    r"_0/attention/dense": "_0/attention_1/output/dense",
    r"_0/attention/LayerNorm": "_0/LayerNorm",
    r"full_layer_layer_norm": "LayerNorm_1",
    r"ffn_output": "ffn_1/intermediate/output/dense",
    r"/ffn/": "/ffn_1/intermediate/dense/",
    r"pooler/(?!dense)": "pooler/dense/",
    r"^predictions/(dense|LayerNorm)": r"cls/predictions/transform/\1",
    r"^(cls/)?predictions/bias": "cls/predictions/output_bias",
    r"^sop_classifier/classifier": "cls/seq_relationship",
    r"^qa_outputs": "cls/squad",
    r"(^classifier/|(?<=relationship/)|(?<=squad/))weight": "output_weights",
    r"(^classifier/|(?<=relationship/)|(?<=squad/))bias": "output_bias",
    r"layer/(\d+)": r"layer_\1",
    r"_embeddings/weight": "_embeddings",
    r"(LayerNorm(_1)?)/weight": r"\1/gamma",
    r"(LayerNorm(_1)?)/bias": r"\1/beta",
    r"/weight$": "/kernel",
}


def google_variables(model):
    variables = {}
    for name, tensor in model.state_dict().items():
        if "decoder" not in name:
            name = name.replace(".", "/")
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            variables[name] = tensor.numpy().T if name.endswith("kernel") else tensor.numpy()
    return variables


def write(folder, model, prefix="bert_model.ckpt", changes=None, **settings):
    variables = google_variables(model) | (changes or {})
    variables = {name: values for name, values in variables.items() if values is not None}
    variables |= {f"bert/pooler/dense/bias/adam_{x}": np.zeros(8, "float32") for x in "mv"}
    variables["global_step"] = np.int64(7)
    tensors = list(map(tf.constant, variables.values()))
    tf.raw_ops.SaveV2(
        prefix=str(folder / prefix),
        tensor_names=list(variables),
        shape_and_slices=[""] * len(tensors),
        tensors=tensors,
    )
    config = model.config.to_dict()
    keys = [*SIZES, "type_vocab_size", "embedding_size", "num_hidden_groups", "inner_group_num"]
    kept = {key: config[key] for key in keys if key in config} | {"hidden_act": "gelu"}
    (folder / f"{config['model_type']}_config.json").write_text(json.dumps(kept | settings))
    return folder


def tiny(class_name, **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**SIZES, **settings)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 0, 0.7)
    return model


def outputs_of(model, ids=IDS):
    with torch.no_grad():
        return [x.numpy() for x in model(torch.tensor(ids)).to_tuple()]


@pytest.mark.parametrize(
    ("class_name", "prefix", "settings"),
    [
        ("BertForPreTraining", "bert_model.ckpt", {}),
        ("AlbertForPreTraining", "model.ckpt-best", {"embedding_size": 4, "num_hidden_groups": 2}),
    ],
)
@pytest.mark.slow
def test_both_pretraining_heads_are_kept(class_name, prefix, settings, tmp_path, recwarn):
    reference = tiny(class_name, **settings)
    (write(tmp_path, reference, prefix) / "vocab.txt").write_text("\n".join(VOCABULARY))
    model = build_bert(tmp_path, task="pretraining")
    found = model(IDS)
    assert_close([found["token_logits"], found["sentence_logits"]], outputs_of(reference), 1e-4)
    assert model.tokenizer.tokenize("The film") == ["the", "film"]
    assert not [each for each in recwarn if each.category is UserWarning]


@pytest.mark.parametrize("ending", [None, "model.ckpt-120", "model.ckpt-120.index"])
def test_a_fine_tuned_classifier_loads_from_its_folder_or_its_prefix(ending, tmp_path):
    reference = tiny("BertForSequenceClassification", num_labels=3)
    write(
        tmp_path, tiny("BertForPreTraining"), "model.ckpt-99"
    )  # Later as text, but not as a step.
    write(tmp_path, reference, "model.ckpt-120")
    model = build_bert(str(tmp_path / (ending or "")), task="auto", labels=["a", "b", "c"])
    assert model.task == "classification"
    assert_close(model(IDS), outputs_of(reference)[0], 1e-4)


def test_a_folder_that_was_converted_in_place_and_alberts_squad_2_heads_are_read(tmp_path):
    reference = tiny("BertForPreTraining")
    write(tmp_path, reference, changes={"answer_class/dense_0/kernel": np.ones(2)})
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.warns(UserWarning, match="answer_class"):
        found = build_bert(tmp_path)(IDS)["sequence_output"]
    assert_close(found, outputs_of(reference.bert)[0], 1e-4)


def test_a_squad_head_is_kept(tmp_path):
    reference = tiny("BertForQuestionAnswering")
    found = build_bert(write(tmp_path, reference), task="auto")(IDS)
    assert_close([found["start_logits"], found["end_logits"]], outputs_of(reference), 1e-4)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"crf/transitions": np.ones(2)}, {}, "variable `crf/transitions`"),
        ({"bert/encoder/layer_0/adapter/kernel": np.ones(2)}, {}, "layer_0/adapter/kernel`"),
        ({"bert/encoder/layer_1/output/dense/bias": None}, {}, "layer_1/output/dense/bias`"),
        ({}, {"intermediate_size": 16}, r"layer_0/intermediate/dense/kernel.*bert_config\.json"),
        ({}, {"num_hidden_layers": 1}, r"bert_config\.json .* `bert/encoder/layer_1/"),
        ({}, {"num_hidden_layers": 3}, "bert/encoder/layer_2/"),
    ],
)
def test_what_does_not_match_is_named(changes, settings, message, tmp_path):
    write(tmp_path, tiny("BertForPreTraining"), changes=changes, **settings)
    with pytest.raises(ValueError, match=message):
        build_bert(tmp_path)


@pytest.mark.parametrize(
    "name", ["bert_model.ckpt.index", "bert_model.ckpt.data-00000-of-00001", "bert_config.json"]
)
def test_a_missing_or_cut_file_is_named(name, tmp_path):
    path = write(tmp_path, tiny("BertForPreTraining")) / name
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises((OSError, ValueError), match=name.partition(".data")[0]):
        build_bert(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        build_bert(tmp_path)


def test_two_unrelated_checkpoints_need_a_choice(tmp_path):
    for prefix in ("bert_model.ckpt", "model.ckpt-5"):
        write(tmp_path, tiny("BertForPreTraining"), prefix)
    with pytest.raises(ValueError, match=r"several checkpoints: bert_model\.ckpt, model\.ckpt-5"):
        build_bert(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "repository", "prefix", "vocabulary"),
    [
        ("bert-tiny", "google/bert_uncased_L-2_H-128_A-2", "bert_model.ckpt", "vocab.txt"),
        ("albert-base", "albert/albert-base-v2", "model.ckpt-best", "30k-clean.model"),
    ],
)
def test_published_weights_in_googles_layout(preset, repository, prefix, vocabulary, tmp_path):
    reference = transformers.AutoModelForPreTraining.from_pretrained(
        repository, hidden_act="gelu_new"
    )
    write(tmp_path, reference, prefix)
    name = "vocab.txt" if preset == "bert-tiny" else "spiece.model"
    shutil.copy(huggingface_hub.hf_hub_download(repository, name), tmp_path / vocabulary)
    ours = build_bert(tmp_path, task="masked_lm")
    from_hub = build_bert(preset, task="masked_lm", activation="gelu_approximate")
    text = "The Capital of France is [MASK], café and all."
    tokens = ours.tokenizer([text])
    assert_close(tokens, from_hub.tokenizer([text]), 0)
    assert_close(ours.encoder(tokens), from_hub.encoder(tokens), 1e-4)
    assert_close(ours(tokens), from_hub(tokens), 1e-4)
    with torch.no_grad():
        expected = reference.base_model(torch.tensor(tokens["token_ids"]).long())[0].numpy()
    assert_close(ours.encoder(tokens)["sequence_output"], expected, 1e-4)
    alone = Tokenizer.from_pretrained(tmp_path / vocabulary, lowercase=False)
    assert alone.tokenize("Paris") != ours.tokenizer.tokenize("Paris")


@pytest.mark.parametrize(
    ("name", "task"),
    [("pretraining", "masked_lm"), ("sharded_classifier", "auto"), ("gpt2", "auto")],
)
def test_tf_model_h5_gives_what_its_writer_did(name, task):
    model = build_bert(H5_FOLDERS / name, task=task)
    assert_close(model(IDS), np.load(H5_FOLDERS / name / "expected.npy"), 1e-4)


def test_tf_model_h5_cannot_point_at_other_files(tmp_path):
    folder = shutil.copytree(H5_FOLDERS / "pretraining", tmp_path / "model")
    (tmp_path / "other").write_bytes(bytes(32))
    with h5py.File(folder / "tf_model.h5", "a") as file:
        file.create_dataset("bert/x/bias:0", (8,), "f4", external=[(tmp_path / "other", 0, 32)])
    with pytest.raises((OSError, ValueError), match="refers to other files"):
        build_bert(folder)
