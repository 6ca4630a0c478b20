"""Figures that need all the predictions at once, so they cannot be Keras metrics."""

import collections
import re
import string
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from bert_blocks.batches.rows import Nest
from bert_blocks.text.tags import Chunk, TagScheme

_CHINESE = re.compile(r"[\u4e00-\u9fff]")
_BEYOND_LATIN_AND_GREEK = re.compile(r"[^\W\x00-\u03ff]")


def confusion_matrix(truth: Nest, predicted: Nest, classes: int) -> np.ndarray:
    """Counts, with a row for each true class and a column for each predicted one."""
    cells = np.asarray(truth, "int64") * classes + np.asarray(predicted, "int64")
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def class_counts(truth: np.ndarray, predicted: np.ndarray, classes: int) -> list[np.ndarray]:
    """For each class: its hits, its predictions and its examples."""
    groups = truth[truth == predicted], predicted, truth
    return [np.bincount(group, minlength=classes) for group in groups]


def f1(hits: Nest, predicted: Nest, actual: Nest) -> Nest:
    return 2 * hits / np.maximum(predicted + actual, 1)


def macro_f1(hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> float:
    """The mean over the classes that occur among the targets or the predictions."""
    occurs = predicted + actual > 0
    return float(f1(hits, predicted, actual)[occurs].sum() / max(occurs.sum(), 1))


def correlations(truth: Nest, predicted: Nest) -> dict[str, float]:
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


def chunks(tags: Sequence[str]) -> list[Chunk]:
    """The entities of one sentence, in the scheme that its own tags show."""
    return TagScheme(tags).read(tags)


def entity_scores(truth: Iterable[set[Chunk]], predicted: Iterable[set[Chunk]]) -> dict[str, float]:
    """Precision, recall and F1 of entities whose bounds and type are both right."""
    counts = [(len(a & b), len(b), len(a)) for a, b in zip(truth, predicted, strict=True)]
    hits, found, actual = np.sum([(0, 0, 0), *counts], axis=0).tolist()
    return {
        "precision": hits / max(found, 1),
        "recall": hits / max(actual, 1),
        "f1": float(f1(hits, found, actual)),
    }


def answer_scores(
    truth: Sequence[list[str]], predicted: Iterable[str], questions: Sequence[str] | None = None
) -> dict[str, float]:
    """Exact match and F1, from 0 to 1, against the best of each question's answers.

    The script of the question and its answers chooses between SQuAD's rules and MLQA's.
    """
    exact, overlap = [], []
    questions = questions or [""] * len(truth)
    for answers, guess, question in zip(truth, predicted, questions, strict=True):
        sample = "".join([question, *answers])
        words = _answer_words(guess, sample)
        options = [_answer_words(answer, sample) for answer in answers or [""]]
        exact.append(words in options)
        overlap.append(max(_word_f1(words, option) for option in options))
    return {"exact_match": float(np.mean(exact)), "f1": float(np.mean(overlap))}


def _answer_words(text: str, sample: str) -> list[str]:
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    if _BEYOND_LATIN_AND_GREEK.search(sample):
        # MLQA drops all of Unicode's punctuation. CMRC 2018 also drops the wide tilde, a symbol.
        text = "".join(c for c in text if unicodedata.category(c)[0] != "P" and c != "～")
    if _CHINESE.search(sample):  # Chinese has no articles or spaces, so characters count as words.
        return _CHINESE.sub(r" \g<0> ", text).split()
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _word_f1(guess: list[str], answer: list[str]) -> float:
    if not guess or not answer:
        return float(guess == answer)
    shared = collections.Counter(guess) & collections.Counter(answer)
    return float(f1(shared.total(), len(guess), len(answer)))
