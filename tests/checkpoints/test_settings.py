"""What a folder declares beside its tensors, against transformers and sentence-transformers."""

import json
import os
import stat
import warnings

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from bert_blocks.storage.hub import Repository
from keras_bert_blocks import Tokenizer, build_bert
from tests.helpers import assert_close, run_python, tiny_model, tiny_tokenizer
from tests.reference import comparable, relative, run_torch, token_inputs, torch_model

TEXTS = ["good", "the film was not very good"]


def edit_json(path, drop=(), **settings):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | settings))


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *[(family, "masked_lm") for family in ("bert", "roberta", "albert", "distilbert")],
        *[(family, "encoder") for family in ("bert", "albert", "distilbert", "gpt2", "xlnet")],
    ],
)
def test_the_tensors_stand_in_for_a_missing_model_type(tmp_path, family, task):
    is_relative = family in ("gpt2", "xlnet")
    theirs = relative(family, "AutoModel") if is_relative else torch_model(family, task)
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop=["model_type", "architectures"])
    model, inputs = build_bert(tmp_path, task=task), token_inputs("roberta")
    assert model.config.family == family
    mask = inputs["attention_mask"]
    expected = comparable(task, run_torch(theirs, inputs), mask)
    assert_close(comparable(task, model(inputs), mask), expected, 1e-4)


def test_a_model_type_that_is_in_doubt_is_not_guessed(tmp_path):
    torch_model("roberta").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop=["model_type"])
    assert build_bert(tmp_path).config.position_offset == 2
    for architectures in (None, ["ElectraModel"]):
        edit_json(tmp_path / "config.json", architectures=architectures)
        with pytest.raises(ValueError, match="do not settle it"):
            build_bert(tmp_path)


def test_a_copy_of_the_bias_that_is_all_zeros_is_not_used(tmp_path):
    theirs, inputs = torch_model("albert", "masked_lm"), token_inputs("albert")
    theirs.save_pretrained(tmp_path)
    bias = theirs.predictions.decoder.bias.detach()
    path = tmp_path / "model.safetensors"
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    tensors |= {"predictions.bias": bias, "predictions.decoder.bias": torch.zeros_like(bias)}
    safetensors.torch.save_file(tensors, path)
    expected = run_torch(theirs, inputs).logits[0].numpy()
    assert_close(build_bert(tmp_path, task="masked_lm")(inputs)[0], expected)


@pytest.mark.parametrize("head", ["MultipleChoice", "NextSentencePrediction"])
def test_a_head_that_no_task_has_is_announced(tmp_path, head):
    getattr(transformers, f"BertFor{head}")(torch_model("bert").config).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="2 tensors .* are not used"):
        build_bert(tmp_path, task="auto")


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForMultipleChoice"])
def test_our_folder_loads_after_transformers_changed_its_head(tmp_path, kind):
    ours = tiny_model("classification")
    ours.save_pretrained(tmp_path)
    theirs = getattr(transformers, kind).from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    theirs.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="options of another task"):
        back = build_bert(tmp_path, task="auto")
    tokens = ours.tokenizer(TEXTS)
    assert back.task == "encoder"
    assert_close(back.encoder(tokens)["pooled_output"], ours.encoder(tokens)["pooled_output"])


@pytest.mark.filterwarnings("ignore:sentence-transformers passes")
@pytest.mark.parametrize(
    "declared",
    [
        {},
        pytest.param(
            {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
            marks=pytest.mark.slow,
        ),
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
)
def test_a_cross_encoder_scores_the_same_after_saving(tmp_path, declared):
    from sentence_transformers import CrossEncoder

    def scores(name):
        return CrossEncoder(str(tmp_path / name), device="cpu").predict([TEXTS, TEXTS[::-1]])

    torch_model("bert", "regression", num_labels=1).save_pretrained(tmp_path / "before")
    tiny_tokenizer(max_length=40).save_pretrained(tmp_path / "before")
    edit_json(tmp_path / "before" / "config.json", drop=["problem_type"], **declared)
    build_bert(tmp_path / "before", task="auto").save(tmp_path / "model.keras")
    build_bert(tmp_path / "model.keras", task="auto").save_pretrained(tmp_path / "after")
    assert_close(scores("after"), scores("before"))


def test_a_regressor_gives_its_own_values_as_a_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    model = tiny_model("regression")
    model.save_pretrained(tmp_path)
    theirs = CrossEncoder(str(tmp_path), device="cpu").predict([TEXTS])
    assert_close(theirs, model(model.tokenizer([TEXTS]))[:, 0])


def test_truncate_dim_and_prompts_are_honoured_and_kept(tmp_path):
    from sentence_transformers import SentenceTransformer

    tiny_model("embedding").save_pretrained(tmp_path / "plain")
    settings = {"truncate_dim": 5, "prompts": {"query": "who is "}, "similarity_fn_name": "dot"}
    theirs = SentenceTransformer(str(tmp_path / "plain"), device="cpu", **settings)
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    expected = theirs.encode(TEXTS, prompt_name="query")
    model = build_bert(tmp_path / "theirs", task="auto")
    assert_close(model.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(model.embed(TEXTS[0], prompt_name="query"), expected[0])
    model.save(tmp_path / "model.keras")
    build_bert(tmp_path / "model.keras", task="auto").save_pretrained(tmp_path / "ours")
    again = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    assert_close(again.encode(TEXTS, prompt_name="query"), expected)
    assert again.similarity_fn_name == "dot"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `tmp_path / "hub"` into a fresh cache, until `hub.clear()`."""
    snapshot = tmp_path / "cache" / "models--a--b" / "snapshots" / ("0" * 40)
    (snapshot.parent.parent / "refs").mkdir(parents=True)
    (snapshot.parent.parent / "refs" / "main").write_text(snapshot.name)
    tiny_model("embedding", pooling="cls").save_pretrained(tmp_path / "hub")
    files = {
        path.relative_to(tmp_path / "hub").as_posix(): path.read_bytes()
        for path in (tmp_path / "hub").rglob("*.*")
    }

    def model_info(name, **options):
        if not files:
            raise OSError("offline")
        return huggingface_hub.ModelInfo(id=name, siblings=[{"rfilename": n} for n in files])

    def download(repository, name, **options):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).write_bytes(files[name])
        return snapshot / name

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return files


def fetch_as_transformers_does():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("a/b", name)


def test_offline_a_whole_cache_loads_quietly(hub):
    build_bert("a/b", task="embedding")
    hub.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert build_bert("a/b", task="embedding").options["pooling"] == "cls"


def test_offline_a_file_that_was_not_fetched_is_not_taken_for_absent(hub):
    fetch_as_transformers_does()
    Tokenizer.from_pretrained("a/b")
    hub.clear()
    with pytest.raises(OSError, match=r"modules\.json of a/b is not in the download cache"):
        build_bert("a/b", task="embedding")


def test_offline_a_cache_that_cannot_tell_is_announced(hub):
    fetch_as_transformers_does()
    hub.clear()
    with pytest.warns(UserWarning, match="only a part of a/b.*pooling"):
        build_bert("a/b", task="embedding")


@pytest.mark.parametrize(
    ("name", "owner"),
    [("bert-base-uncased", "google-bert"), ("distilbert-base-uncased", "distilbert")],
)
def test_old_names_mean_what_they_did(hub, tmp_path, monkeypatch, name, owner):
    assert Repository(name).name == f"{owner}/{name}"
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer(max_length=7).save_pretrained(name)  # A folder of that name still comes first.
    assert Tokenizer.from_pretrained(name).max_length == 7


def test_saving_to_a_url(tmp_path, monkeypatch):
    gfile = pytest.importorskip("tensorflow").io.gfile
    monkeypatch.chdir(tmp_path)
    tiny_model("embedding").save_pretrained("ram://checkpoints/model")
    model = tiny_model()
    model.save_pretrained("ram://checkpoints/model")
    model.tokenizer.save_pretrained("ram://checkpoints/tokenizer")
    for save in (model.save_pretrained, model.tokenizer.save_pretrained):
        with pytest.raises(ValueError, match="nowhere://"):
            save("nowhere://bucket/model")
    assert not list(tmp_path.iterdir())
    assert not gfile.exists("ram://checkpoints/model/modules.json")
    for name in ("model/config.json", "model/model.safetensors", "tokenizer/tokenizer.json"):
        gfile.copy(f"ram://checkpoints/{name}", name.split("/")[1])
    again = build_bert(tmp_path, task="auto")
    np.testing.assert_array_equal(again(again.tokenizer(TEXTS)), model(model.tokenizer(TEXTS)))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_saved_files_have_the_usual_permissions(tmp_path):
    (tmp_path / "plain").touch()
    tiny_model().save_pretrained(tmp_path)
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1


LIGHT = """
import sys
from bert_blocks import Tokenizer
assert Tokenizer.from_pretrained(sys.argv[1]).tokenize("Good") == ["good"]
print(*sys.modules)
"""


def test_a_tokenizer_needs_no_heavy_library(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    loaded = set(run_python("-c", LIGHT, tmp_path).stdout.split())
    heavy = {"huggingface_hub", "sentencepiece", "keras", "chardet", "filelock", "openpyxl"}
    assert not loaded & heavy
