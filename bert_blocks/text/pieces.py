"""What each kind of vocabulary says about its pieces, and how to drop or replace some."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers

from bert_blocks.text.encoding import normalized
from bert_blocks.text.symbols import keeps_symbols_apart, with_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer

_ZIPF_SHIFT = 30  # The share of the piece at a rank is taken to be 1 / (rank + this).
_EVERYDAY_RANK = 3000  # The rank given to an everyday character, where the vocabulary has none.


class Pieces:
    """A tokenizer's vocabulary, with everything indexed by id.

    Attributes:
        names: The pieces as the vocabulary writes them. An id with no piece has `""`.
        texts: What each stands for, with a space first if it starts a word.
        prior: How common the tokenizer takes each to be, up to a factor. It is 0 if tokenizing
            never produces the piece.
        fixed: The ids that the tokenizer cannot do without.
        parts: The ids that must be kept for a piece to be made, if there are any.
    """

    texts: list[str]
    prior: np.ndarray

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._file = json.loads(tokenizer.backend.to_str())
        self._model = self._file["model"]
        self.ids = tokenizer.backend.get_vocab()
        self.names = [""] * (max(self.ids.values()) + 1)
        for name, index in self.ids.items():
            self.names[index] = name
        template = tokenizer.template
        self.fixed = {*template.start, *template.middle, *template.end, tokenizer.pad_token_id}
        self.fixed |= {*tokenizer.special_token_ids, *tokenizer.backend.get_added_tokens_decoder()}
        self.fixed |= self.find([self._model.get("unk_token")])
        self.parts: dict[int, list[int]] = {}
        self._describe()

    def find(self, names: Iterable[str]) -> set[int]:
        return {self.ids[name] for name in names if name in self.ids}

    def _describe(self) -> None:
        """Sets `texts` and `prior`, and adds to `fixed` and `parts`."""
        raise NotImplementedError

    def alphabet(self, characters: Iterable[str]) -> set[int]:
        """The pieces that spell these normalized characters, wherever in a word they stand."""
        return self.find(characters)

    def can_spell(self, index: int) -> bool:
        """Whether pieces of one character could stand in for this one."""
        return all(character in self.ids for character in self.names[index])

    def missing(self, word: str) -> set[str]:
        """The pieces of one character that the vocabulary lacks to spell a normalized word."""
        return {character for character in word if character not in self.ids}

    def unreachable(self) -> Iterable[int]:
        """The ids of the pieces that tokenizing never produces, such as `[unused0]`."""
        return ()

    def renamed(self, names: Mapping[int, str]) -> Tokenizer:
        """The same tokenizer with new pieces at these ids, which may continue past the last."""
        file = self._file | {"model": self._model | {"vocab": self._renamed_vocabulary(names)}}
        return self._tokenizer.rebuilt(file, list(names.values()))

    def _renamed_vocabulary(self, names: Mapping[int, str]) -> object:
        # Added tokens are listed too. Otherwise they would be numbered anew, after the new pieces.
        return {name: i for i, name in (dict(enumerate(self.names)) | dict(names)).items() if name}

    def _model_fields(self, new_ids: dict[int, int]) -> dict[str, Any]:
        """The entries of tokenizer.json's `model` that change when only these ids are kept."""
        vocabulary = self._model["vocab"].items()
        return {"vocab": {name: new_ids[old] for name, old in vocabulary if old in new_ids}}

    def subset(self, old_ids: list[int]) -> Tokenizer:
        """The same tokenizer with only these pieces, numbered in order."""
        new_ids = {old: new for new, old in enumerate(old_ids)}
        file = self._file | {
            "model": self._model | self._model_fields(new_ids),
            "added_tokens": [t | {"id": new_ids[t["id"]]} for t in self._file["added_tokens"]],
            "post_processor": _renumbered(self._file["post_processor"], new_ids),
        }
        smaller = self._tokenizer.rebuilt(file)
        # The symbols that were dropped are now unknown, so the rule must part them from words too.
        return with_symbols_apart(smaller) if keeps_symbols_apart(smaller) else smaller


class _WordPieces(Pieces):
    def _describe(self) -> None:
        self._prefix = prefix = self._model["continuing_subword_prefix"]
        self.texts = [
            name[len(prefix) :] if name.startswith(prefix) and name != prefix else " " + name
            for name in self.names
        ]
        self.prior = np.zeros(len(self.names))
        rank = 0
        for index, text in enumerate(self.texts):
            if not self._is_one_word(text[1:] if text[0] == " " else "a" + text):
                continue
            # Longer pieces are listed from the commonest, but characters by their code points.
            if len(character := text.lstrip(" ")) > 1:
                place = rank = rank + 1
            else:
                place = _EVERYDAY_RANK if _is_everyday(character) else 10 * len(self.names)
            self.prior[index] = 1 / (place + _ZIPF_SHIFT)

    def _is_one_word(self, text: str) -> bool:
        """Whether the pre-tokenizer leaves a text whole. If not, it can never be one piece."""
        if text.isascii() and text.isalpha():
            return True
        backend = self._tokenizer.backend
        text = normalized(backend, text)
        return not backend.pre_tokenizer or len(backend.pre_tokenizer.pre_tokenize_str(text)) == 1

    def alphabet(self, characters: Iterable[str]) -> set[int]:
        found = self.find(start + c for c in characters for start in ("", self._prefix))
        return {index for index in found if self.prior[index]}

    def can_spell(self, index: int) -> bool:
        text = self.texts[index]
        first, rest = (text[1:2], text[2:]) if text[0] == " " else (self._prefix + text[0], text)
        return first in self.ids and all(self._prefix + c in self.ids for c in rest)

    def missing(self, word: str) -> set[str]:
        # A letter of a longer word gets both its forms, as new words will have it in other places.
        starts = ("", self._prefix) if len(word) > 1 else ("",)
        return {start + c for c in word for start in starts if start + c not in self.ids}

    def unreachable(self) -> Iterable[int]:
        # Users who give placeholders a meaning begin at `[unused0]`, so the last ones come first.
        found = np.flatnonzero(self.prior == 0).tolist()
        return sorted(found, key=lambda index: ("unused" not in self.names[index], -index))


class _UnigramPieces(Pieces):
    def _describe(self) -> None:
        self.texts = [name.replace("▁", " ") for name in self.names]
        scores = np.array([score for _, score in self._model["vocab"]])
        self.prior = np.zeros(len(self.names))
        # A score of 0 marks a piece that was listed by hand.
        self.prior[: len(scores)] = np.where(scores < 0, np.exp(scores), 0.1 / _EVERYDAY_RANK)
        self.prior[[not name for name in self.names]] = 0
        # The piece with the lowest score stays, since an unknown character's cost depends on it.
        self.fixed |= {int(scores.argmin()), self._model["unk_id"], *self.find("▁")} - {None}
        if self._model.get("byte_fallback"):
            self.fixed |= self.find(f"<0x{byte:02X}>" for byte in range(256))

    def unreachable(self) -> Iterable[int]:
        # A piece that loses to shorter ones on its own text loses to them in every word.
        tokenize = self._tokenizer.backend.model.tokenize
        rarest_first = np.argsort(self.prior, kind="stable").tolist()
        return (index for index in rarest_first if len(tokenize(self.names[index])) > 1)

    def _renamed_vocabulary(self, names: Mapping[int, str]) -> object:
        listed = dict(enumerate(self._model["vocab"]))
        # So low a score displaces no other piece, and leaves the lowest piece what it was.
        score = min(score for _, score in listed.values()) + 1e-3
        new = dict(enumerate(self.names)) | dict(names)
        return [
            listed[index] if index in listed and index not in names else [new[index], score]
            for index in range(len(new))
        ]

    def _model_fields(self, new_ids: dict[int, int]) -> dict[str, Any]:
        listed = self._model["vocab"]
        return {
            "vocab": [listed[old] for old in new_ids if old < len(listed)],
            "unk_id": new_ids.get(self._model["unk_id"]),
        }


class _BytePieces(Pieces):
    def _describe(self) -> None:
        decoder = tokenizers.decoders.ByteLevel()
        self.texts = [decoder.decode([name]) for name in self.names]
        self.fixed |= self.find(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        self.prior = np.zeros(len(self.names))
        for rank, (left, right) in enumerate(self._model["merges"]):
            index = self.ids[left + right]
            self.parts.setdefault(index, []).extend((self.ids[left], self.ids[right]))
            self.prior[index] = self.prior[index] or 1 / (rank + _ZIPF_SHIFT)

    def _model_fields(self, new_ids: dict[int, int]) -> dict[str, Any]:
        merges = [pair for pair in self._model["merges"] if self.ids["".join(pair)] in new_ids]
        return super()._model_fields(new_ids) | {"merges": merges}


def read_pieces(tokenizer: Tokenizer) -> Pieces:
    subwords: Any = tokenizer.backend.model
    if isinstance(subwords, tokenizers.models.WordPiece):
        return _WordPieces(tokenizer)
    if isinstance(subwords, tokenizers.models.Unigram):
        return _UnigramPieces(tokenizer)
    if (
        isinstance(subwords, tokenizers.models.BPE)
        and re.search(r"\bByteLevel\(", repr(tokenizer.backend.pre_tokenizer))
        and not (subwords.continuing_subword_prefix or subwords.end_of_word_suffix)
    ):
        return _BytePieces(tokenizer)
    raise ValueError(
        "Only WordPiece, unigram and byte-level BPE vocabularies can be pruned. This one is "
        f"another kind of {type(subwords).__name__} vocabulary."
    )


def _is_everyday(character: str) -> bool:
    """Whether it is a currency sign, in Windows-1252, or among GB 2312's common ideographs."""
    return (
        unicodedata.category(character) == "Sc"
        or bool(character.encode("cp1252", "ignore"))
        or b"\xb0" <= character.encode("gb2312", "ignore") < b"\xd8"
    )


def _renumbered(processor: Any, new_ids: dict[int, int]) -> Any:
    """A copy of tokenizer.json's post-processor, with new ids for the tokens that it adds."""
    if processor is None:
        return None
    changed = dict(processor)
    for role in {"cls", "sep"} & changed.keys():
        changed[role] = [processor[role][0], new_ids[processor[role][1]]]
    if "special_tokens" in changed:
        changed["special_tokens"] = {
            name: token | {"ids": [new_ids[old] for old in token["ids"]]}
            for name, token in processor["special_tokens"].items()
        }
    if "processors" in changed:
        changed["processors"] = [_renumbered(step, new_ids) for step in processor["processors"]]
    return changed
