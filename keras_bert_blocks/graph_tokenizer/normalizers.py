"""The normalizers of the tokenizers library. Their tables come from trying every character."""

import base64
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tokenizers

from keras_bert_blocks.graph_tokenizer import arrays, characters
from keras_bert_blocks.graph_tokenizer.arrays import Array, previous, where
from keras_bert_blocks.graph_tokenizer.characters import BOUNDARY, SAME, SPACES, Characters, spelled
from keras_bert_blocks.graph_tokenizer.kinds import Kinds
from keras_bert_blocks.graph_tokenizer.matching import collapse
from keras_bert_blocks.graph_tokenizer.tables import Trie

Spec = Mapping[str, Any]  # One component, as tokenizer.json describes it.

_BY_CHARACTER = ("BertNormalizer", "Lowercase", "StripAccents", "Nmt", "NFD", "NFKD")
# Regex dialects differ, so only the usual patterns for a run of spaces are translated.
_RUN_OF_SPACES = re.compile(r"( |\\s)(\+|\{([1-9]),\})?")
_LONGEST_GRAPHEME = 5  # The most bytes in a grapheme that a precompiled map looks up whole.


def normalize(text: Characters, spec: Spec | None) -> Characters:
    for by_character, steps in itertools.groupby(_steps(spec), _is_by_character):
        if by_character:  # One table does the work of them all.
            together = json.dumps({"type": "Sequence", "normalizers": list(steps)})
            text = characters.substitute(text, text.points, _changes(together))
        else:
            text = functools.reduce(_apply, steps, text)
    return text


def ignores_neighbours(spec: Spec | None) -> bool:
    """Whether what becomes of a character depends on that character alone."""
    return all(map(_is_by_character, _steps(spec)))


def _is_by_character(step: Spec) -> bool:
    return step["type"] in _BY_CHARACTER


def _steps(spec: Spec | None) -> list[Spec]:
    """A flat list, in which each of Unicode's normal forms has become its stages."""
    match spec:
        case None:
            return []
        case {"type": "Sequence", "normalizers": parts}:
            steps = [step for part in parts for step in _steps(part)]
            return [  # Marks that are about to go need no sorting.
                step
                for step, after in itertools.pairwise([*steps, {"type": None}])
                if (step["type"], after["type"]) != ("SortMarks", "StripAccents")
            ]
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
            stages = [form.replace("C", "D"), "SortMarks", *["Compose"] * ("C" in form)]
            return [{"type": stage} for stage in stages]
    return [spec]


def _apply(text: Characters, step: Spec) -> Characters:
    match step:
        case {"type": "SortMarks"}:
            classes = characters.classify(text.points, _combining_classes())
            is_mark = arrays.minimum(classes, 1)
            order = arrays.argsort((is_mark != previous(is_mark)).cumsum() * 256 + classes)
            return text._replace(points=text.points[order])
        case {"type": "Compose"}:
            return _compose(text)
        case {"type": "Precompiled", "precompiled_charsmap": encoded} if encoded:
            return _precompiled(text, encoded)
        case {"type": "Strip"}:
            for side, nearest in (("left", arrays.last_where), ("right", arrays.next_where)):
                if step[f"strip_{side}"]:
                    is_space = characters.is_among(text.points, SPACES)
                    text = text.without(is_space & text.is_special[nearest(~is_space)])
            return text
        case {"type": "Replace", "pattern": {"String": string}, "content": content} if string:
            text, found, _ = collapse(text, {string: 1})
            return characters.substitute(text, found + 1, {2: spelled(content)})
        case {"type": "Replace", "pattern": {"Regex": regex}, "content": content}:
            if run := _RUN_OF_SPACES.fullmatch(regex):
                inside = characters.is_among(text.points, " " if run[1] == " " else SPACES)
                is_last = inside
                if run[2]:
                    lengths = arrays.next_where(~inside) - arrays.last_where(~inside) - 1
                    inside = lengths >= int(run[3] or 1)
                    is_last = ~arrays.following(inside)
                keys = where(inside, where(is_last, 2, 1), 0)
                return characters.substitute(text, keys, {1: (), 2: spelled(content)})
    raise characters.unsupported("normalizer", json.dumps(step, ensure_ascii=False))


@functools.cache
def _changes(normalizer_json: str) -> dict[int, tuple[int, ...]]:
    """What a normalizer makes of each character that it does not leave alone."""
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    holder = json.dumps({"normalizer": json.loads(normalizer_json), "model": empty_model})
    normalized = tokenizers.Tokenizer.from_str(holder).normalizer.normalize_str
    numbers: dict[tuple[int, ...], int] = {(SAME,): 0}

    def number(character: str) -> int:
        if (result := normalized(character)) == character:
            return 0
        points = tuple(SAME if other == character else ord(other) for other in result)
        return numbers.setdefault(points, len(numbers))

    found = characters.for_every_character(number)
    results, changed = list(numbers), np.flatnonzero(found)
    return dict(zip(changed.tolist(), (results[n] for n in found[changed]), strict=True))


@functools.cache
def _combining_classes() -> np.ndarray:
    """Each code point's canonical combining class, or 0 if the library does not know it."""
    decompose = tokenizers.normalizers.NFD().normalize_str

    def combining_class(character: str) -> int:
        number = unicodedata.combining(character)
        # These marks have the highest class and the lowest. They pass over any known mark.
        return number if number and decompose(f"\u0345{character}\u0334")[-1] == "\u0345" else 0

    return characters.for_every_character(combining_class)


def _compose(text: Characters) -> Characters:
    """In each round, every base character takes in the first mark after it that it can."""
    pairs = Trie(_compositions())

    def combine(points: Array, starts: Array, ends: Array, _: Array) -> tuple[Array, ...]:
        classes, at = characters.classify(points, _combining_classes()), arrays.positions(points)
        bases = previous(arrays.last_where(classes == 0))
        labels = pairs.labels(points)
        composed = pairs.values(pairs.step(pairs.step(Trie.ROOT, labels[bases]), labels))
        can_join = (composed >= 0) & ((bases == at - 1) | (previous(classes) < classes))
        earlier = can_join.cumsum()
        joins = can_join & (earlier - earlier[bases] == 1) & ~can_join[bases]
        points += arrays.add_at(bases, where(joins, composed - points[bases], 0), at.shape)
        return *Characters(points, starts, ends).without(joins), joins.any()

    return Characters(*arrays.loop(lambda *state: state[-1], combine, *text, True)[:-1])


@functools.cache
def _compositions() -> dict[Any, int]:
    compose = tokenizers.normalizers.NFC().normalize_str
    pairs = {}
    for point, parts in _changes(json.dumps({"type": "NFD"})).items():
        first, last = compose("".join(map(chr, parts[:-1]))), chr(parts[-1])
        if len(first) == 1 and compose(first + last) == chr(point):
            pairs[spelled(first + last)] = point
    return pairs


def _precompiled(text: Characters, encoded: str) -> Characters:
    """SentencePiece's character map, as the library applies it, which is grapheme by grapheme.

    If a short grapheme starts with a key, all of it becomes the shortest such key's value.
    Otherwise its characters are looked up singly.
    """
    entries = dict(_precompiled_entries(base64.b64decode(encoded)))
    replacements = {ord(key): spelled(value) for key, value in entries.items() if len(key) == 1}
    longer = {spelled(key): spelled(value) for key, value in entries.items() if len(key) > 1}
    numbers = {value: BOUNDARY + 2 + i for i, value in enumerate(dict.fromkeys(longer.values()))}
    replacements |= {number: value for value, number in numbers.items()} | {BOUNDARY + 1: ()}

    points = arrays.minimum(text.points, BOUNDARY)
    begins = Kinds(points).short_grapheme_edges()
    firsts = arrays.last_where(begins)
    is_short = (
        arrays.add_at(firsts, characters.utf8_sizes(points), points.shape) <= _LONGEST_GRAPHEME
    )
    found, _ = Trie({key: numbers[value] for key, value in longer.items()}).longest(points, begins)
    is_joint = begins & is_short & (found >= 0)
    is_key = is_joint | characters.is_among(points, [key for key in entries if len(key) == 1])
    keys = where(~begins & (is_short & is_key)[firsts], BOUNDARY + 1, points)
    return characters.substitute(text, where(is_joint, found, keys), replacements)


def _precompiled_entries(blob: bytes) -> Iterator[tuple[str, str]]:
    """Yields the short keys that have no shorter key as a prefix, with their values.

    The blob holds a byte count, a double-array trie of that size and NUL-terminated values.
    """
    end = 4 + int.from_bytes(blob[:4], "little")
    units = np.frombuffer(blob[4:end], "<u4").astype("int64")
    offsets = (units >> 10) << ((units & 0x200) >> 6)
    labels = np.arange(1, 256)
    level = [(b"", offsets[0])]
    for _ in range(_LONGEST_GRAPHEME):
        parents, level = level, []
        for prefix, base in parents:
            for label in labels[units[base ^ labels] & 0x800000FF == labels].tolist():
                node, key = base ^ label, prefix + bytes([label])
                if units[node] & 0x100:
                    start = end + (units[node ^ offsets[node]] & 0x7FFFFFFF)
                    yield key.decode(), blob[start : blob.index(0, start)].decode()
                else:
                    level.append((key, node ^ offsets[node]))
