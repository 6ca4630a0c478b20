"""From the caller's bytes to a model's inputs."""

import json
from typing import NamedTuple

import tokenizers

from bert_blocks.text.encoding import normalized
from bert_blocks.text.symbols import EMOJI, symbol_pattern
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.graph_tokenizer import arrays, characters
from keras_bert_blocks.graph_tokenizer.arrays import Array, following, maximum, minimum, where
from keras_bert_blocks.graph_tokenizer.characters import ADDED_TOKEN, Characters
from keras_bert_blocks.graph_tokenizer.matching import find_added_tokens
from keras_bert_blocks.graph_tokenizer.normalizers import Spec, ignores_neighbours, normalize
from keras_bert_blocks.graph_tokenizer.pre_tokenizers import split_into_words
from keras_bert_blocks.graph_tokenizer.subwords import split_into_tokens
from keras_bert_blocks.graph_tokenizer.tables import take


class Tokens(NamedTuple):
    """Each token's id, its range of characters and its word's number. A boundary's id is -1."""

    ids: Array
    starts: Array
    ends: Array
    words: Array


class Batch(NamedTuple):
    """Tokens laid out in rows, as a model takes them."""

    #: `token_ids`, `padding_mask` and `segment_ids`, each `[B, L]`.
    inputs: dict[str, Array]
    #: For each position, its index in the tokens if it holds one of the last text, or else 0.
    origins: Array
    #: `[B, 1]`: whether tokens were left out.
    truncated: Array


def tokenize(text: Characters, backend: tokenizers.Tokenizer) -> Tokens:
    spec = _description(backend)
    return _split(text, _prepare(text, spec, backend), spec)


def tokenize_bytes(data: Array, text: Characters, backend: tokenizers.Tokenizer) -> Tokens:
    """As `tokenize`, but quicker for plain ASCII. `text` is what `data` decodes to.

    One small table then does the decoding, the normalizing and the search for added tokens, which
    are half of the ops. That matters for a single short text, not for a batch.
    """
    spec = _description(backend)
    if not ignores_neighbours(spec["normalizer"]):
        return _split(text, _prepare(text, spec, backend), spec)

    def in_full() -> Characters:
        return _prepare(characters.decode_utf8(data).text, spec, backend)

    points, at = take(_plain_points(spec, backend), data), arrays.positions(data)
    prepared = arrays.replace_if((points < 0).any(), in_full, Characters(points, at, at + 1))
    return _split(text, Characters(*prepared), spec)


def _plain_points(spec: Spec, backend: tokenizers.Tokenizer) -> list[int]:
    """The one code point that each byte becomes wherever it stands, or -1."""
    before, after = ({token[:1] for token in tokens} for tokens in _added_tokens(spec, backend))
    points = [-1] * characters.END + [characters.BOUNDARY] * 2
    for byte in range(128):
        result = normalized(backend, chr(byte))
        if len(result) == 1 and chr(byte) not in before and result not in after:
            points[byte] = ord(result)
    return points


def _added_tokens(spec: Spec, backend: tokenizers.Tokenizer) -> tuple[dict[str, Spec], ...]:
    """The added tokens that are looked for before the text is normalized, and those after."""
    before = {t["content"]: t for t in spec["added_tokens"] if not t["normalized"]}
    after = {normalized(backend, t["content"]): t for t in spec["added_tokens"] if t["normalized"]}
    return before, after


def _prepare(text: Characters, spec: Spec, backend: tokenizers.Tokenizer) -> Characters:
    """Normalizes the text, and puts one code point in the place of each added token."""
    before, after = _added_tokens(spec, backend)
    return find_added_tokens(normalize(find_added_tokens(text, before), spec["normalizer"]), after)


def _split(original: Characters, prepared: Characters, spec: Spec) -> Tokens:
    words = split_into_words(prepared, spec["pre_tokenizer"])
    (text, begins), is_first, ids = split_into_tokens(words, spec["model"])

    firsts, lasts = arrays.runs(is_first)
    ids = where(text.is_special, text.points - ADDED_TOKEN, ids)
    tokens = Tokens(ids[firsts], text.starts[firsts], text.ends[lasts], begins.cumsum()[firsts])
    if any(map(symbol_pattern, (spec["pre_tokenizer"] or {}).get("pretokenizers", ()))):
        return _hide_unknown_emoji(original, tokens, spec["model"])
    return tokens


def _hide_unknown_emoji(original: Characters, tokens: Tokens, model: Spec) -> Tokens:
    """Empties unknown emoji's ranges, to keep them out of spans, as `split_with_offsets` does."""
    unknown_id = model["unk_id"] if "unk_id" in model else model["vocab"][model["unk_token"]]
    is_hidden = characters.matches(original.points[tokens.starts], EMOJI)
    is_hidden &= tokens.ids == unknown_id
    is_hidden |= following(is_hidden) & (following(tokens.starts) == tokens.starts)
    return tokens._replace(ends=where(is_hidden, tokens.starts, tokens.ends))


def _description(backend: tokenizers.Tokenizer) -> Spec:
    """The content of tokenizer.json."""
    try:
        return json.loads(backend.to_str())
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise characters.unsupported("custom component", error) from error


def assemble(
    ids: Array, tokenizer: Tokenizer, is_pair: bool, sequence_length: int | None, shortest: int = 0
) -> Batch:
    """Truncates, adds the special tokens and pads, as `text.encoding` does.

    Args:
        ids: `Tokens.ids`. With pairs, all the first texts come before all the second.
        sequence_length: The length to pad to. By default it is that of the longest row.
        shortest: A row with fewer tokens is given padding tokens that count as real ones.
    """
    template = tokenizer.template
    limit = min(tokenizer.max_length, sequence_length or tokenizer.max_length)
    room = limit - template.size(is_pair)
    if room < 1 + is_pair:
        raise ValueError(
            f"A length of {limit} is too short for a pair. Raise `sequence_length` or the "
            f"tokenizer's `max_length` to at least {limit - room + 2}."
        )
    edges = arrays.flatnonzero(ids < 0)
    firsts, lengths = (
        [column.reshape(1 + is_pair, -1)[part][:, None] for part in range(1 + is_pair)]
        for column in (edges[:-1] + 1, edges[1:] - edges[:-1] - 1)
    )
    counts = _share(lengths[0], lengths[1], room) if is_pair else [minimum(lengths[0], room)]
    totals = maximum(sum(counts[1:], counts[0]) + template.size(is_pair), shortest)
    columns = arrays.arange(sequence_length or maximum(totals.reshape(-1).max(), 0))
    at = columns + (totals - arrays.size(columns) if tokenizer.pads_left else totals * 0)

    # Indices into the tokens, which are followed by the special ones and the padding. Each run is
    # written from its start to the end of the row, over the runs before it.
    specials = [*template.start, *template.middle, *template.end, tokenizer.pad_token_id]
    special = arrays.size(ids)
    indices, start = at * 0 + special + (len(specials) - 1), totals * 0
    for before, first, length, count in zip(
        (template.start, template.middle), firsts, lengths, counts, strict=False
    ):
        indices = where(at >= start, at - start + special, indices)
        special, start = special + len(before), start + len(before)
        place, in_text = at - start, at >= start
        if tokenizer.keep != "head":
            head = count // 4 if tokenizer.keep == "both" else 0
            place += where(place < head, 0, length - count)
        indices = where(in_text, first + place, indices)
        start += count
    end = arrays.size(ids) + len(template.start) + len(template.middle)
    indices = where(at >= start, end + minimum(at - start, len(template.end)), indices)

    mask = ((at >= 0) & (at < totals)).astype("int32")
    segments = where(in_text, mask * template.second_segment, 0) if is_pair else at * 0
    if template.summary_segment is not None:
        segments = where(at == totals - 1, template.summary_segment, segments)
    token_ids = arrays.concatenate([ids, specials])[indices]
    return Batch(
        {"token_ids": token_ids, "padding_mask": mask, "segment_ids": segments},
        where(in_text & (at < start), indices, 0),
        sum(lengths[1:], lengths[0]) > room,
    )


def assemble_one(ids: Array, tokenizer: Tokenizer) -> Batch:
    """As `assemble` for one text without padding, in a third of the ops."""
    template = tokenizer.template
    if not template.size(False) or template.summary_segment is not None:
        return assemble(ids, tokenizer, False, None, 1)
    size, room = arrays.size(ids), tokenizer.max_length - template.size(False)
    length = size - 2
    count = minimum(length, room)
    at = arrays.arange(count + template.size(False))
    place = at + (1 - len(template.start))
    is_start, is_end = place <= 0, place > count
    if tokenizer.keep != "head":
        head = count // 4 if tokenizer.keep == "both" else 0
        place += where(place <= head, 0, length - count)
    special = at + size
    indices = where(is_start, special, where(is_end, special - count, place))[None]
    token_ids = arrays.concatenate([ids, [*template.start, *template.end]])[indices]
    zeros = indices * 0
    return Batch(
        {"token_ids": token_ids, "padding_mask": zeros + 1, "segment_ids": zeros},
        where(indices < size, indices, 0),
        (length > room).reshape(1, 1),
    )


def _share(first: Array, second: Array, room: int) -> list[Array]:
    """The tokens to keep of each text. The shorter gets up to half of the room, rounded down."""
    half = where(first <= second, room // 2, room - room // 2)
    kept = minimum(first, maximum(half, room - second))
    return [kept, minimum(second, room - kept)]
