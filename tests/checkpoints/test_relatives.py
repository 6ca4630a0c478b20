"""GPT-2, BART and XLNet against small random transformers models."""

import numpy as np
import pytest
import torch
import transformers

from keras_bert_blocks import Tokenizer, TokenizerLayer, build_bert
from tests.helpers import LABELS, assert_close, tiny_tokenizer, to_numpy
from tests.reference import relative, run_torch
from tests.sweeps import sweep

IDS = np.array([[2, 7, 9, 3, 11, 3], [2, 12, 3, 3, 0, 0]])
RIGHT = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(int)}
LEFT = {name: np.stack([x[0], np.roll(x[1], 2)]) for name, x in RIGHT.items()}
LEFT["token_type_ids"] = np.array([[0, 0, 0, 1, 1, 2], [3, 3, 0, 0, 0, 2]])
CASES = [
    ("gpt2", "encoder", "AutoModel"),
    ("gpt2", "causal_lm", "AutoModelForCausalLM"),
    ("bart", "encoder", "AutoModel"),
    ("bart", "seq2seq", "AutoModelForSeq2SeqLM"),
    ("bart", "classification", "AutoModelForSequenceClassification"),
    ("xlnet", "encoder", "AutoModel"),
    ("xlnet", "classification", "AutoModelForSequenceClassification"),
    ("xlnet", "token_classification", "AutoModelForTokenClassification"),
    ("xlnet", "pretraining", "AutoModelForPreTraining"),
]


def real(outputs, inputs):
    if isinstance(outputs, dict):
        names = ("logits", "token_logits", "sequence_output", "last_hidden_state")
        outputs = next(outputs[name] for name in names if name in outputs)
    outputs = np.asarray(outputs)
    return outputs[inputs["attention_mask"] > 0] if outputs.ndim == 3 else outputs


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", sweep(CASES, quick=[CASES[1], CASES[3], CASES[8]]), ids="-".join)
def test_in_and_out(tmp_path, case):
    family, task, auto = case
    reference, inputs = relative(family, auto), LEFT if family == "xlnet" else RIGHT
    reference.save_pretrained(tmp_path / "in")
    expected = real(run_torch(reference, inputs), inputs)
    model = build_bert(tmp_path / "in", task="auto", tokenizer=tiny_tokenizer())
    assert (model.task, model.count_params()) == (task, reference.num_parameters())
    assert_close(real(to_numpy(model(inputs)), inputs), expected, 1e-4)
    assert_close(real(model.predict(inputs, verbose=0), inputs), expected, 1e-4)  # Packed.
    model.save_pretrained(tmp_path / "out")
    again, info = getattr(transformers, auto).from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(info.values()), info
    assert_close(real(run_torch(again, inputs), inputs), expected)


@pytest.mark.parametrize(("family", "task", "auto"), [CASES[1], CASES[3]])
@pytest.mark.slow
def test_the_loss_is_transformers(tmp_path, family, task, auto):
    reference = relative(family, auto)
    reference.save_pretrained(tmp_path)
    labels = (
        np.where(IDS > 0, IDS, -100) if family == "gpt2" else np.array([[5, 3, -100], [8, 9, 3]])
    )
    expected = run_torch(reference, {**RIGHT, "labels": labels}).loss.item()
    loss = build_bert(tmp_path, task=task).evaluate(RIGHT, labels, verbose=0)
    assert loss == pytest.approx(expected, abs=1e-4)


def test_xlnet_with_memory_and_a_permutation(tmp_path):
    reference = relative("xlnet", "AutoModelForPreTraining")
    reference.save_pretrained(tmp_path)
    model, random = build_bert(tmp_path, task="auto"), np.random.default_rng(0)
    before = {name: x[:, 1:] for name, x in LEFT.items()}
    memory = model.encoder(before, return_hidden_states=True)["hidden_states"][:-1]
    mems = run_torch(reference, before, use_mems=True).mems
    order = np.stack([random.permutation(6) for _ in range(2)])
    readable, targets = order[:, None] < order[:, :, None], np.argsort(-order)[:, :2]
    theirs = {"mems": mems, "perm_mask": torch.tensor(~readable).float()}
    ours = {**LEFT, "memory": memory}
    for extra, own in [({"mems": mems}, {}), (theirs, {"permutation_mask": readable})]:
        expected = run_torch(reference.transformer, LEFT, **extra).last_hidden_state
        assert_close(model.encoder(ours | own)["sequence_output"], expected.numpy(), 1e-4)
    mapping = torch.eye(6)[targets]
    expected = run_torch(reference, LEFT, **theirs, target_mapping=mapping).logits
    found = model(ours | {"permutation_mask": readable, "target_positions": targets})
    assert_close(found["token_logits"], expected.numpy(), 1e-4)


def test_the_permutation_objective_predicts_each_token_from_those_before_it(tmp_path):
    """Its loss is that of one of the two orders in which two targets can be predicted."""
    reference = relative("xlnet", "AutoModelForPreTraining")
    reference.save_pretrained(tmp_path)
    model, inputs = build_bert(tmp_path, task="auto"), {"input_ids": IDS[:1]}
    losses = []
    for first, second in [(1, 4), (4, 1)]:
        hidden = torch.zeros(1, 6, 6)
        hidden[:, :, [first, second]] = 1
        hidden[:, second, first] = 0
        options = {"perm_mask": hidden, "target_mapping": torch.eye(6)[None, [first, second]]}
        losses.append(
            run_torch(
                reference, {**inputs, "labels": IDS[:1, [first, second]]}, **options
            ).loss.item()
        )
    labels = np.where(np.isin(np.arange(6), [1, 4]), IDS[:1], -100)
    loss = model.evaluate(inputs, labels, verbose=0, return_dict=True)["loss"]
    assert np.abs(np.subtract(losses, loss)).min() < 1e-4 < abs(losses[0] - losses[1])


@pytest.mark.slow
def test_xlnets_tokenizer_pads_on_the_left_and_ends_with_its_summary_token(tmp_path):
    special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
    pieces = [(token, -1.0) for token in [*special, "▁a", "▁film", "▁good", "▁", "s"]]
    theirs = transformers.XLNetTokenizer(vocab=pieces)
    theirs.save_pretrained(tmp_path)
    relative("xlnet", "AutoModel").save_pretrained(tmp_path)
    tokenizer = Tokenizer.from_pretrained(tmp_path)
    for texts in (["a good film", "films"], [("a", "good films"), ("film", "a")]):
        ours, expected = (
            tokenizer(texts),
            theirs(texts, padding=True, return_token_type_ids=True, return_tensors="np"),
        )
        assert_close(ours["token_ids"], expected["input_ids"], 0)
        assert_close(ours["padding_mask"], expected["attention_mask"], 0)
        assert_close(ours["segment_ids"], expected["token_type_ids"] * ours["padding_mask"], 0)
        assert_close(TokenizerLayer(tokenizer)(np.array(texts, object)), ours, 0)
    for task in ("classification", "token_classification"):
        model, texts = build_bert(tmp_path, task=task, labels=LABELS[task]), ["a good film", "a"]
        inputs = {"attention_mask": tokenizer(texts)["padding_mask"]}
        assert_close(
            *(real(x, inputs) for x in (model.predict(texts, verbose=0), model(tokenizer(texts))))
        )


@pytest.mark.parametrize(
    ("preset", "task", "message"),
    [
        ("gpt2", "masked_lm", "A causal model cannot do the task 'masked_lm'. Its tasks are"),
        ("bart-base", "question_answering", "encoder-decoder cannot"),
        ("xlnet-base", "causal_lm", "XLNet cannot"),
        ("bert-tiny", "seq2seq", "needs a decoder"),
        ("gpt3-175b", "causal_lm", "weights need 698 GB"),
    ],
)
def test_what_a_family_cannot_do(preset, task, message):
    with pytest.raises(ValueError, match=message):
        build_bert(preset, task=task, pretrained=False)


def test_gpt3_has_no_weights():
    with pytest.raises(ValueError, match="No weights of gpt3-small are public"):
        build_bert("gpt3-small")
