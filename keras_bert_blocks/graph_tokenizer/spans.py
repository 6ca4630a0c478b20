"""From logits to entities and answers, as byte offsets into the caller's text.

The rules are those of `text.words` and `text.tags`, and the tests hold the two together.
"""

from collections.abc import Mapping

import numpy as np

from bert_blocks.text.spans import AnswerRule, EntityRule, SpanRule
from bert_blocks.text.tag_grammar import TagGrammar
from bert_blocks.text.tags import TagScheme
from bert_blocks.text.viterbi import FORBIDDEN
from bert_blocks.text.words import KEYCAP
from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.graph_tokenizer.arrays import Array, last_where, next_where, previous, where
from keras_bert_blocks.graph_tokenizer.characters import Source
from keras_bert_blocks.graph_tokenizer.kinds import Kinds
from keras_bert_blocks.graph_tokenizer.tables import take
from keras_bert_blocks.graph_tokenizer.tag_paths import best_tags
from keras_bert_blocks.graph_tokenizer.tokenizing import Batch, Tokens

_IMPOSSIBLE = -1e30


class Places:
    """Where each position's token lies in its text, as `words.token_spans` has it.

    The batch's rows are laid end to end.
    """

    def __init__(self, source: Source, tokens: Tokens, batch: Batch) -> None:
        self.source, self.batch, self.kinds = source, batch, Kinds(source.text.points)
        self.rows, self.length = arrays.size(batch.origins), batch.origins.shape[1]
        origins = batch.origins.reshape(-1)
        is_ink = self.kinds.where(lambda kind: not kind.is_space)
        is_edge = self.kinds.grapheme_edges()
        starts = next_where(is_ink)[tokens.starts[origins]]
        ends = last_where(is_ink)[tokens.ends[origins] - 1] + 1
        self.is_visible, self.words = (starts < ends) & (origins > 0), tokens.words[origins]
        self.starts, self.ends = last_where(is_edge)[starts], next_where(is_edge)[ends]

    def spans(self, starts: Array, ends: Array, types: Array) -> Array:
        """Turns ranges of characters into rows of bytes. A row whose type is -1 is unused."""
        columns = self.source.byte_starts[starts], self.source.byte_ends[ends - 1], types
        table = arrays.concatenate([column[:, None] for column in columns])
        return where(types[:, None] < 0, -1, table)


def find(
    rule: SpanRule, places: Places, served: Mapping[str, Array], most: int | None = None
) -> tuple[Array, Array]:
    """Gives spans `[B, most, 3]` and their scores. By default there is just room for them all."""
    if isinstance(rule, AnswerRule):
        return _answers(rule, places, served[rule.outputs[0]], served[rule.outputs[1]])
    return _entities(rule, places, served, most)


def _entities(
    rule: EntityRule, places: Places, served: Mapping[str, Array], most: int | None
) -> tuple[Array, Array]:
    reads, starts, ends = _find_words(places, rule.by_token)
    logits = served[rule.outputs[0]].reshape(-1, len(rule.tags))[reads]
    texts = reads // places.length
    if rule.tags_of_intents is not None:
        intents = served["scores"].argmax()[texts]
        logits = where(take(rule.tags_of_intents, intents) > 0, logits, FORBIDDEN)
    if rule.as_sequence:
        tags = best_tags(TagGrammar(rule.tags), logits, texts, places.rows)
        confidence = logits.softmax().reshape(-1)[arrays.positions(texts) * len(rule.tags) + tags]
    else:
        tags, confidence = logits.argmax(), logits.softmax().max()

    scheme = TagScheme(rule.tags)
    roles, names = zip(*(scheme.tags[label] for label in rule.tags), strict=True)
    numbers = [
        -1 if role == "O" else scheme.types.index(name)
        for role, name in zip(roles, names, strict=True)
    ]
    types = where(arrays.positions(tags) == 0, -1, take(numbers, tags))
    continues = (take([role in "IE" for role in roles], tags) > 0) & (types >= 0)
    continues &= previous(take([role in "BI" for role in roles], tags) > 0)
    begins = ~(continues & (types == previous(types)) & (texts == previous(texts)))
    firsts, lasts = arrays.runs(begins)
    totals = arrays.add_at(begins.cumsum() - 1, confidence, firsts.shape)

    # Each text lists the entities among its runs. Unused rows show run 0, which is no entity.
    is_entity = types[firsts] >= 0
    counts = arrays.add_at(texts[firsts], is_entity, places.rows[None])
    slots = arrays.arange(most or arrays.maximum(counts.max(), 1))
    ranks = where(slots < counts[:, None], (counts.cumsum() - counts + 1)[:, None] + slots, 0)
    shown = arrays.flatnonzero(is_entity | (firsts == 0))[ranks]
    scores = where(is_entity, totals / (lasts - firsts + 1).astype("float32"), 0.0)
    return places.spans(starts[firsts], ends[lasts], types[firsts])[shown], scores[shown]


def _find_words(text: Places, by_token: bool) -> tuple[Array, Array, Array]:
    """Each word's first position and range of characters, after one word that is not there."""
    seen = arrays.flatnonzero(arrays.concatenate([[1], text.is_visible.astype("int32")]))
    at = arrays.maximum(seen - 1, 0)
    starts, ends = where(seen > 0, text.starts[at], 0), where(seen > 0, text.ends[at], 1)
    firsts, lasts = arrays.runs((starts >= previous(ends)) | (seen == 0))  # They share a grapheme.
    at, starts, ends = at[firsts], starts[firsts], ends[lasts]
    if by_token:
        return at, starts, ends
    numbers = text.words[at]
    is_alone = text.kinds.where(lambda kind: kind.stands_alone)
    bases = last_where(text.kinds.where(lambda kind: not kind.is_attached))[ends - 1]
    begins = (numbers != previous(numbers)) | (arrays.positions(at) < 2) | is_alone[starts]
    begins |= text.source.text.points[ends - 1] == ord(KEYCAP)
    firsts, lasts = arrays.runs(begins | previous(is_alone[arrays.maximum(bases, starts)]))
    return at[firsts], starts[firsts], ends[lasts]


def _answers(
    rule: AnswerRule, places: Places, start_logits: Array, end_logits: Array
) -> tuple[Array, Array]:
    _, longest, allow_none = rule
    starts, ends, length = start_logits.reshape(-1), end_logits.reshape(-1), places.length
    at, row_starts = arrays.positions(starts), arrays.arange(places.rows) * length
    row_ends = at - at % length + length - 1
    ahead = arrays.minimum(at[:, None] + np.arange(longest), row_ends[:, None])
    is_possible = places.is_visible[:, None] & places.is_visible[ahead]
    totals = where(is_possible, starts[:, None] + ends[ahead], _IMPOSSIBLE).reshape(places.rows, -1)
    best = totals.argmax() + row_starts * longest
    first, last = best // longest, ahead.reshape(-1)[best]

    none = places.batch.inputs["padding_mask"].argmax()  # The first token stands for "no answer".
    competes = (arrays.arange(length) == none[:, None]) | (places.batch.origins > 0)
    start_chances, end_chances = (
        where(competes, logits, _IMPOSSIBLE).softmax().reshape(-1)
        for logits in (start_logits, end_logits)
    )
    none += row_starts
    is_found = totals.max() >= (starts[none] + ends[none] if allow_none else _IMPOSSIBLE / 2)
    scores = where(
        is_found,
        start_chances[first] * end_chances[last],
        start_chances[none] * end_chances[none] if allow_none else 1.0,
    )
    spans = places.spans(places.starts[first], places.ends[last], where(is_found, 0, -1))
    return spans[:, None], scores[:, None]
