"""Overlapping windows in a SavedModel: `bert_blocks.text.windows`, with TensorFlow ops.

Importing this module imports TensorFlow.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from bert_blocks.tasks.shared.task import Task
from bert_blocks.text.spans import AnswerRule
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.graph_tokenizer.arrays import Array, maximum, minimum, where
from keras_bert_blocks.graph_tokenizer.to_tensorflow import Reader, compute
from keras_bert_blocks.graph_tokenizer.tokenizing import Batch, assemble

Tensors = dict[str, tf.Tensor]
_UNLIMITED = 2**30


class Windows:
    """Lays a batch of texts out in windows. Of a pair, the first is repeated in every window.

    Attributes:
        batch: A row for each window.
        owners: The number of each window's text.
        whole: A row for each text, however long.
        sources: For each position of `whole`, its place in the window that gives it most context,
            counted through the rows of `batch`.
    """

    def __init__(
        self, ids: Array, tokenizer: Tokenizer, is_pair: bool, overlap: int | None
    ) -> None:
        template = tokenizer.template
        boundaries = arrays.flatnonzero(ids < 0)
        firsts, lengths = (
            [column.reshape(1 + is_pair, -1)[part] for part in range(1 + is_pair)]
            for column in (boundaries[:-1] + 1, boundaries[1:] - boundaries[:-1] - 1)
        )
        # For each text, `lead` is the tokens kept of a pair's first text, `room` is what a window
        # has left for the other, and `shared` is the overlap of two windows.
        length, budget = lengths[-1], tokenizer.max_length - template.size(is_pair)
        lead = minimum(lengths[0], maximum(budget // 2, budget - length)) * int(is_pair)
        room = budget - lead
        wanted = min(128, tokenizer.max_length // 3) if overlap is None else overlap
        shared = minimum(wanted, room // 2)
        step = maximum(room - shared, 1)
        counts = (maximum(length - shared, 1) + step - 1) // step

        self.owners, numbers = arrays.repeat(counts)
        starts = numbers * step[self.owners]
        sizes = minimum(length[self.owners] - starts, room[self.owners])
        pieces = [(firsts[0][self.owners], lead[self.owners])] * is_pair
        self.batch = _rows(ids, [*pieces, (firsts[-1][self.owners] + starts, sizes)], tokenizer)
        pieces = [(firsts[0], lead)] * is_pair
        self.whole = _rows(ids, [*pieces, (firsts[-1], length)], tokenizer.limited(_UNLIMITED))

        whole_mask, mask = (rows.inputs["padding_mask"] for rows in (self.whole, self.batch))
        # A mask's `argmax` is the amount of padding on the left, which only XLNet has.
        at = arrays.arange(whole_mask.shape[1]) - whole_mask.argmax()[:, None]
        before_text = lead + len(template.start) + len(template.middle) * is_pair
        number = (at - (before_text + shared // 2)[:, None]) // step[:, None]
        number = minimum(maximum(number, 0), counts[:, None] - 1)
        window = (counts.cumsum() - counts)[:, None] + number
        column = at - number * step[:, None] + mask.argmax()[window]
        self.sources = where(whole_mask > 0, window * mask.shape[1] + column, 0)


def _rows(ids: Array, pieces: list[tuple[Array, Array]], tokenizer: Tokenizer) -> Batch:
    """Assembles runs of `ids`. `pieces` has their starts and sizes, for each text of a row."""
    starts, sizes = (arrays.concatenate(columns) for columns in zip(*pieces, strict=True))
    piece, place = arrays.repeat(sizes + 1)
    # Index 0 of `ids` is a boundary, which must come before the runs and after each.
    chosen = arrays.concatenate([[0], where(place < sizes[piece], starts[piece] + place, 0)])
    batch = assemble(ids[chosen], tokenizer, len(pieces) == 2, None)
    return batch._replace(origins=chosen[batch.origins])


def serve_in_windows(
    task: Task, reader: Reader, network: Callable[..., Tensors], texts: Sequence[tf.Tensor]
) -> tuple[Tensors, Tensors]:
    """Returns the token inputs of the whole texts, and their windows' outputs, combined."""
    count = tf.size(texts[0])
    # Windows cannot be laid out for no texts, so an empty batch is computed with one empty text.
    texts = [tf.concat([x, tf.fill([tf.maximum(1 - count, 0)], "")], 0) for x in texts]
    overlap = task.options["window_overlap"]
    windows = Windows(reader.tokens.ids, task.need_tokenizer(), len(texts) == 2, overlap)
    known = reader(texts, windows.batch, None)
    served = network(*(known[windows.batch.inputs[name]] for name in task.export_inputs))
    owners, sources = compute([windows.owners, windows.sources], known)
    tokens = {name: compute([array], known)[0] for name, array in windows.whole.inputs.items()}

    rule, outputs = task.span_rule, {}
    for name, values in served.items():
        if rule and name in rule.outputs:
            stitched = tf.gather(tf.reshape(values, [-1, *values.shape[2:]]), sources)
            is_real = tokens["padding_mask"][(..., *[None] * len(values.shape[2:]))] > 0
            outputs[name] = tf.where(is_real, stitched, task.padding_value)
        elif values.dtype.is_floating:
            head = task.parts[0]
            activation = head.export_activation if name == head.export_output else "linear"
            outputs[name] = _mean_of_logits(values, owners, activation)
    if isinstance(rule, AnswerRule):
        outputs |= _best_answers(rule, reader, windows, known, served, texts[-1])
    elif rule:
        outputs |= reader.spans(rule, windows.whole, known, outputs, texts[-1])
    return tf.nest.map_structure(lambda values: values[:count], (tokens, outputs))


def _mean_of_logits(values: tf.Tensor, owners: tf.Tensor, activation: str) -> tf.Tensor:
    """Averages each text's windows as they were before `activation`."""
    if activation == "linear":
        return tf.math.segment_mean(values, owners)
    logs = tf.math.log(tf.maximum(values, 1e-37))
    if activation == "softmax":
        return tf.nn.softmax(tf.math.segment_mean(logs, owners))
    logits = logs - tf.math.log1p(-tf.minimum(values, 1 - 2**-24))
    return tf.sigmoid(tf.math.segment_mean(logits, owners))


def _best_answers(
    rule: AnswerRule,
    reader: Reader,
    windows: Windows,
    known: dict[Array, tf.Tensor],
    served: Tensors,
    contexts: tf.Tensor,
) -> Tensors:
    """For each context, the span with the highest sum of logits in any of its windows."""
    owners, origins = compute([windows.owners, windows.batch.origins], known)
    must_answer = rule._replace(allow_none=False)
    found = reader.spans(must_answer, windows.batch, known, served, tf.gather(contexts, owners))

    # A span's score is a product of two softmaxes, so their denominators give its logits back.
    competes = (origins > 0) | (tf.range(tf.shape(origins)[1]) == 0)
    logits = [tf.where(competes, served[name], -1e30) for name in rule.outputs]
    log_denominator = sum(tf.reduce_logsumexp(x, axis=1) for x in logits)
    totals = tf.math.log(tf.maximum(found["span_scores"][:, 0], 1e-37)) + log_denominator
    totals = tf.where(found["spans"][:, 0, 0] >= 0, totals, -1e30)
    best = _best_window(totals, owners)
    answers = {name: tf.gather(values, best) for name, values in found.items()}
    if not rule.allow_none:
        return answers

    # Most windows lack the answer, so "no answer" is scored where it is least likely.
    none_totals = logits[0][:, 0] + logits[1][:, 0]
    least = _best_window(-none_totals, owners)
    is_none = (tf.gather(none_totals, least) > tf.gather(totals, best))[:, None]
    none_scores = tf.gather(tf.exp(none_totals - log_denominator), least)[:, None]
    return {
        "spans": tf.where(is_none[..., None], -1, answers["spans"]),
        "span_scores": tf.where(is_none, none_scores, answers["span_scores"]),
        "span_texts": tf.where(is_none, "", answers["span_texts"]),
    }


def _best_window(values: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
    """For each text, the first of its windows that has the highest value."""
    is_best = values == tf.gather(tf.math.segment_max(values, owners), owners)
    count = tf.size(values)
    return tf.math.segment_min(tf.where(is_best, tf.range(count), count - 1), owners)
