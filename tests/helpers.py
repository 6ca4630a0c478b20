"""Tiny models and model-written data that need no network."""

import os
import string
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bert_blocks.config.presets import PRESETS
from keras_bert_blocks import BertConfig, Tokenizer, build_bert
from keras_bert_blocks.models import TASKS

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
ALL_TASKS = list(TASKS)
TRAINABLE_TASKS = [task for task in TASKS if task != "encoder"]
UNLABELLED = ("encoder", "masked_lm", "pretraining", "causal_lm")
SHAPES = {
    "causal_lm": {
        "family": "gpt2",
        "causal": True,
        "pre_norm": True,
        "num_segments": 0,
        "pooler": False,
    },
    "seq2seq": {
        "family": "bart",
        "num_decoder_layers": 1,
        "position_offset": 2,
        "num_segments": 0,
        "pooler": False,
        "layer_norm_epsilon": 1e-5,
    },
}
XLNET = {
    "family": "xlnet",
    "position_type": "relative",
    "num_segments": 5,
    "pooler": False,
    "hidden_head": True,
}
#: The presets whose layers differ from BERT's, and what else makes a tiny model use all of them.
NEWER_LAYERS = {
    "modernbert-base": {"attention_window": 2},
    "mpnet-base": {},
    "deberta-v2-xlarge": {"relative_buckets": 32, "max_relative_distance": 40},
}

WORDS = (
    "the a film plot is was good great bad dull not very and in ann bob paris rome lives who where"
)
VOCABULARY = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    *dict.fromkeys([*WORDS.split(), *string.ascii_lowercase, *".,?!中文"]),
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
TINY = BertConfig(
    vocabulary_size=len(VOCABULARY),
    num_layers=2,
    num_heads=2,
    hidden_dim=16,
    intermediate_dim=32,
    max_sequence_length=48,
    initializer_range=0.2,  # Large enough that a wrong mask or position shows in the outputs.
)
LABELS = {
    "classification": ["negative", "positive"],
    "multi_label": ["praise", "blame", "plot"],
    "token_classification": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
}
LABELS["intent_slots"] = {"intents": ["ask", "tell"], "slots": LABELS["token_classification"]}


def tiny_tokenizer(**settings):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens(VOCABULARY[:5])
    return Tokenizer(backend, **settings)


def tiny_model(task="classification", seed=0, **overrides):
    """The same weights for the same seed."""
    keras.utils.set_random_seed(seed)
    settings = {
        "labels": LABELS.get(task),
        "tokenizer": tiny_tokenizer(),
        **SHAPES.get(task, {}),
        **overrides,
    }
    return build_bert(TINY, task=task, **settings)


def like_preset(preset):
    """Overrides that give a tiny model a preset's architecture."""
    fields = {**PRESETS[preset].fields, **NEWER_LAYERS[preset]}
    sizes = "vocabulary_size num_layers num_heads hidden_dim intermediate_dim max_sequence_length"
    return {name: value for name, value in fields.items() if name not in sizes.split()}


def examples(task, count=11, seed=0):
    """Inputs of unequal length, and targets that a tiny model can learn."""
    random = np.random.default_rng(seed)
    rows = [_example(task, random) for _ in range(count)]
    targets = [target for _, target in rows]
    return [text for text, _ in rows], None if task in UNLABELLED else targets


def write_corpus(path, documents=12, seed=0):
    """Documents of a few sentences, with blank lines between them."""
    stories = examples("pretraining", 3 * documents, seed)[0]
    path.write_text("\n\n".join(". ".join(stories[n::documents]) for n in range(documents)))
    return path


def _example(task, random):
    def pick(words):
        return str(random.choice(words.split()))

    subject, verdict = pick("film plot"), pick("good great bad dull")
    person, place = pick("ann bob"), pick("paris rome")
    filler = "very " * random.integers(6)
    liked = verdict in ("good", "great")
    review = f"the {subject} was {filler}{verdict}"
    story = f"{filler}{person} lives in {place}"
    if task == "pretraining":  # Some have too few sentences for a pair.
        return f"{review}. {story}." if filler else review, None
    if task == "seq2seq":
        return story, f"{place} {person}" + " !" * bool(filler)
    if task == "multi_label":
        return review, ["praise" if liked else "blame"] + ["plot"] * (subject == "plot")
    # No two alike, because rounding would decide the ranks of equal predictions.
    distinct = f"{review} {pick(' '.join(string.ascii_lowercase))}"
    if task == "regression":
        return distinct, float(liked)
    tags = ["O"] * filler.count(" ") + ["B-PER", "O", "O", "B-LOC"]
    if task == "token_classification":
        return story.split(), tags
    if task == "intent_slots":
        return [*story.split(), "." if liked else "?"], ("tell" if liked else "ask", [*tags, "O"])
    if task == "question_answering":
        question, answer = [("who ?", person), ("where is it ?", place)][random.integers(2)]
        return (question, story), {"text": answer, "start": story.index(answer)}
    if task == "embedding":
        other = pick("good bad")
        return (distinct, f"a {other} film"), float(liked == (other == "good"))
    return review, "positive" if liked else "negative"


class Crash(keras.callbacks.Callback):
    def __init__(self, after_steps):
        self.left = after_steps

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def to_numpy(nest):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, nest)


def assert_close(actual, expected, atol=1e-5):
    actual, expected = (keras.tree.flatten(to_numpy(nest)) for nest in (actual, expected))
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)


def run_python(*arguments, cwd=ROOT, timeout=600, **environment):
    """Runs Python in a fresh process, and returns the finished process."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result
