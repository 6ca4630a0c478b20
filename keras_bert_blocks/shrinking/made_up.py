"""Ways to make up texts like a user's, for a teacher to answer."""

from collections.abc import Callable

import numpy as np

from bert_blocks.tasks.shared.types import Inputs
from bert_blocks.text.perturbing import perturb
from bert_blocks.text.pieces import read_pieces
from bert_blocks.text.pruning import VocabularyRanking
from bert_blocks.text.rewording import Rewording
from bert_blocks.text.tokenizer import Tokenizer
from bert_blocks.text.units import UNSPACED
from keras_bert_blocks.models.task_model import TaskModel

#: Given the real texts and a count, makes up that many.
TextMaker = Callable[[Inputs, int, np.random.Generator], Inputs]

_RECOMBINED = 0.5  # The share of the made-up texts that are spliced or cropped before rewording.
# One word of the vocabulary in this many is kept out of training, so that a test has new words.
_ONE_WORD_IN = 6
# The ranges from which a text's share of replaced words is drawn. With the second, the loss on
# made-up texts is about that on what other people write.
_REPLACED_TO_TRAIN, _REPLACED_TO_TEST = (0.1, 0.6), (0.15, 0.65)


def for_training(teacher: TaskModel, ranking: VocabularyRanking, size: int) -> TextMaker:
    """Rewords texts with the words that a student with `size` pieces has."""
    rewording = _rewording(teacher, ranking, size, is_test=False)

    def make_up(texts: Inputs, count: int, rng: np.random.Generator) -> Inputs:
        recombined = perturb(texts, round(count * _RECOMBINED), rng)
        return rewording(recombined + _in_turn(texts, count - len(recombined), rng), rng)

    return make_up


def for_testing(teacher: TaskModel, ranking: VocabularyRanking) -> TextMaker:
    """Rewords texts with other words, among them any that the student's vocabulary has lost."""
    rewording = _rewording(teacher, ranking, ranking.useful, is_test=True)
    return lambda texts, count, rng: rewording(_in_turn(texts, count, rng), rng)


def as_in_first_release(tokenizer: Tokenizer) -> TextMaker:
    """The texts of a run that version 0.1.0 began, without which its checkpoints cannot resume."""
    pieces = read_pieces(tokenizer).texts
    starts = (text.strip() for text in pieces if text.startswith(" ") or UNSPACED.match(text))
    words = [word for word in starts if word.isalpha()]
    return lambda texts, count, rng: perturb(texts, count, rng, words)


def _rewording(
    teacher: TaskModel, ranking: VocabularyRanking, size: int, is_test: bool
) -> Rewording:
    words, endings = ranking.words_and_endings(size)
    is_for_tests = (np.arange(len(ranking.seen)) % _ONE_WORD_IN == 0) & ~ranking.seen
    chosen = {index: word for index, word in words.items() if is_for_tests[index] == is_test}
    return Rewording(
        teacher.text_task.need_tokenizer(),
        teacher.encoder.embeddings.token_embedding.read_rows,
        chosen,
        endings,
        _REPLACED_TO_TEST if is_test else _REPLACED_TO_TRAIN,
    )


def _in_turn(texts: Inputs, count: int, rng: np.random.Generator) -> Inputs:
    """Every text is used before any is used again."""
    return [texts[number] for number in np.resize(rng.permutation(len(texts)), count)]
