import itertools

import pytest
import transformers

from keras_bert_blocks import build_bert
from tests.helpers import ALL_TASKS, LABELS, assert_close, tiny_model, tiny_tokenizer, to_numpy
from tests.reference import (
    AUTO_CLASSES,
    SETTINGS,
    auto_class,
    comparable,
    run_torch,
    token_inputs,
    torch_model,
)
from tests.sweeps import sweep

SAVABLE = [task for task in ALL_TASKS if task != "intent_slots"]
pytestmark = pytest.mark.filterwarnings("ignore:The .* head on")


def assert_transformers_agrees(model, folder, inputs):
    model.save_pretrained(folder)
    theirs, info = auto_class(model.task).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    mask = inputs["attention_mask"]
    expected = comparable(model.task, run_torch(theirs, inputs), mask)
    assert_close(comparable(model.task, to_numpy(model(inputs)), mask), expected)
    return theirs


HEADS = [task for task in AUTO_CLASSES if task not in ("embedding", "pretraining")]
EACH_ONCE = list(zip(SETTINGS, itertools.cycle(HEADS)))


@pytest.mark.parametrize(
    "case", sweep([*itertools.product(SETTINGS, HEADS)], quick=EACH_ONCE), ids="-".join
)
def test_transformers_loads_every_family_and_task(tmp_path, case):
    family, task = case
    torch_model(family, initializer_range=0.4).save_pretrained(tmp_path / "base")
    model = build_bert(tmp_path / "base", task=task, labels=LABELS.get(task))
    theirs = assert_transformers_agrees(model, tmp_path / "out", token_inputs(family))
    if task in LABELS:
        assert list(theirs.config.id2label.values()) == LABELS[task]


@pytest.mark.parametrize(
    "overrides", [{"tie_embeddings": False}, {"sharing": "all", "embedding_dim": 4}]
)
def test_a_config_is_written_as_the_family_that_computes_it(tmp_path, overrides):
    assert_transformers_agrees(tiny_model("masked_lm", **overrides), tmp_path, token_inputs("bert"))


@pytest.mark.parametrize(
    "task",
    sweep(SAVABLE, quick=["regression", "pretraining"]),
)
def test_round_trip_keeps_task_labels_length_and_tokenizer(tmp_path, task):
    model = tiny_model(task, max_length=20, long_text="tail")
    model.save_pretrained(tmp_path)
    again = build_bert(tmp_path, task="auto")
    assert (again.task, again.max_length, again.options) == (task, 20, model.options)
    assert again.labels == model.labels or task == "regression"
    pairs = [("Who?", "Ann lives in Rome.")]
    assert_close(again(again.tokenizer(pairs)), model(model.tokenizer(pairs)), 0)


def test_transformers_tokenizes_as_we_do(tmp_path):
    model = tiny_model(tokenizer=tiny_tokenizer())
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)("Ann [MASK] émigré", "Rome!")
    ours = model.tokenizer(("Ann [MASK] émigré", "Rome!"))
    assert theirs["input_ids"] == ours["token_ids"][0].tolist()
    assert theirs["token_type_ids"] == ours["segment_ids"][0].tolist()


@pytest.mark.parametrize("pooling", sweep(["mean", "cls", "max", "mean_sqrt_len"], quick=["mean"]))
def test_sentence_transformers_agrees_both_ways(tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    model = tiny_model("embedding", pooling=pooling, normalize=pooling == "mean", max_length=6)
    model.save_pretrained(tmp_path / "ours")
    theirs = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    texts = ["good", "the film was not very good"]
    with pytest.warns(UserWarning, match="truncated"):
        assert_close(model.embed(texts), theirs.encode(texts))
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    assert_close(build_bert(tmp_path / "theirs", task="auto").embed(texts), theirs.encode(texts))


def test_what_transformers_cannot_compute_is_refused(tmp_path):
    with pytest.raises(ValueError, match="sharing='attention'"):
        tiny_model(sharing="attention").save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_saving_again_keeps_the_users_files_and_drops_stale_ones(tmp_path):
    tiny_model("embedding").save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("card")
    tiny_model("embedding").save_pretrained(tmp_path / "earlier")
    tiny_model("regression").save_pretrained(tmp_path)
    assert build_bert(tmp_path / "earlier", task="auto").tokenizer.tokenize("good") == ["good"]
    assert (tmp_path / "README.md").read_text() == "card"
    assert build_bert(tmp_path, task="auto").task == "regression"
