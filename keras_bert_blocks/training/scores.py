"""Figures that need all the predictions at once, so they cannot be Keras metrics."""

import collections
import re
import string
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def confusion_matrix(truth: Any, predicted: Any, classes: int) -> np.ndarray:
    """Counts, with a row for each true class and a column for each predicted one."""
    cells = np.asarray(truth, "int64") * classes + np.asarray(predicted, "int64")
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def f1(hits: Any, predicted: Any, actual: Any) -> Any:
    return 2 * hits / np.maximum(predicted + actual, 1)


def macro_f1(hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> float:
    """The mean over the classes that occur among the targets or the predictions."""
    occurs = predicted + actual > 0
    return float(f1(hits, predicted, actual)[occurs].sum() / max(occurs.sum(), 1))


def correlations(truth: Any, predicted: Any) -> dict[str, float]:
    """Pearson and Spearman, averaged over the columns. A constant column scores 0."""
    truth, predicted = (np.reshape(x, (len(x), -1)).astype("float64") for x in (truth, predicted))
    columns = list(zip(truth.T, predicted.T, strict=True))
    return {
        "pearson": float(np.mean([_pearson(a, b) for a, b in columns])),
        "spearman": float(np.mean([_pearson(_ranks(a), _ranks(b)) for a, b in columns])),
    }


def _pearson(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]


def chunks(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Returns each entity's first word, the word after its last, and its type.

    It reads IOB1, IOB2 and BIOES as the CoNLL scorer does: an I tag that continues nothing starts
    an entity. Neighbouring tags without a prefix, such as `PER PER`, are one entity.
    """
    found: list[tuple[int, int, str]] = []
    open_kind = None
    for index, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if re.match(r"[BIMESLU]-.", tag) else ("I", tag)
        if tag in ("B", "I"):
            prefix, kind = tag, ""
        if tag == "O":
            open_kind = None
            continue
        if kind == open_kind and prefix in "IMEL":
            found[-1] = (found[-1][0], index + 1, kind)
        else:
            found.append((index, index + 1, kind))
        open_kind = kind if prefix in "BIM" else None
    return found


def entity_scores(truth: Iterable[set[Any]], predicted: Iterable[set[Any]]) -> dict[str, float]:
    """Precision, recall and F1 of entities whose bounds and type are both right."""
    counts = [(len(a & b), len(b), len(a)) for a, b in zip(truth, predicted, strict=True)]
    hits, found, actual = np.sum([(0, 0, 0), *counts], axis=0).tolist()
    return {
        "precision": hits / max(found, 1),
        "recall": hits / max(actual, 1),
        "f1": float(f1(hits, found, actual)),
    }


def answer_scores(truth: Iterable[list[str]], predicted: Iterable[str]) -> dict[str, float]:
    """SQuAD's exact match and F1, from 0 to 1, against the best of each question's answers."""
    exact, overlap = [], []
    for answers, guess in zip(truth, predicted, strict=True):
        words = _answer_words(guess)
        options = [_answer_words(answer) for answer in answers or [""]]
        exact.append(words in options)
        overlap.append(max(_word_f1(words, option) for option in options))
    return {"exact_match": float(np.mean(exact)), "f1": float(np.mean(overlap))}


def _answer_words(text: str) -> list[str]:
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    # Chinese has no spaces, so its characters count as words, as in MLQA.
    return re.findall(r"[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+", re.sub(r"\b(a|an|the)\b", " ", text))


def _word_f1(guess: list[str], answer: list[str]) -> float:
    if not guess or not answer:
        return float(guess == answer)
    shared = collections.Counter(guess) & collections.Counter(answer)
    return float(f1(shared.total(), len(guess), len(answer)))
