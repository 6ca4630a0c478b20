"""Text to token ids and back."""

import contextlib
import copy
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from bert_blocks import checks
from bert_blocks.config.presets import PRESETS
from bert_blocks.storage.atomic import PathLike, atomic_path, join
from bert_blocks.storage.damage import reading
from bert_blocks.storage.hub import Repository
from bert_blocks.storage.single_file import VocabularyFile, vocabulary_in
from bert_blocks.text.encoding import KEEP, Encoding, Template, pad, pair_lengths, shorten
from bert_blocks.text.inputs import SURROGATES, Text, as_list, as_pairs, as_texts, as_word_lists
from bert_blocks.text.readability import MOSTLY, Alphabet, advice
from bert_blocks.text.vocabulary_files import (
    check_numbering,
    find_special_tokens,
    read_tokenizer,
)

# Texts are tokenized a chunk at a time, since the backend's encodings take much memory.
_CHARACTERS_PER_CHUNK = 200_000


class Tokenizer:
    """A WordPiece, SentencePiece or byte-level BPE tokenizer.

    Args:
        backend: A `tokenizers.Tokenizer` whose post-processor adds the special tokens.
        special_tokens: Tokens by role (`pad`, `unk`, `cls`, `sep`, `mask`, `eos`). The usual
            spellings are found without it.
        max_length: The most tokens in a sequence, special ones included.
        keep: The part of a longer text to keep: `"head"`, `"tail"` or `"both"`.
        allow_unreadable: Whether to take text that the vocabulary cannot read without a warning,
            and to train on it. It can also be set as an attribute.
        learnt_tokens: The characters that `fit` has put into the vocabulary. The attribute of
            this name maps each to its id.

    Example:

    ```python
    tokenizer = Tokenizer.from_pretrained("bert-tiny")
    batch = tokenizer(["A wonderful film.", "Dull."])
    tokenizer.decode(batch["token_ids"][0])
    ```
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        special_tokens: Mapping[str, str] | None = None,
        max_length: int = 512,
        keep: str = "head",
        allow_unreadable: bool = False,
        learnt_tokens: Sequence[str] = (),
    ) -> None:
        if backend.truncation or backend.padding:
            backend = copy.deepcopy(backend)
            backend.no_truncation()
            backend.no_padding()
        self.backend = backend
        self.special_tokens = find_special_tokens(backend, special_tokens or {})
        self.template = _find_template(backend)
        self.allow_unreadable = allow_unreadable
        self.learnt_tokens = {
            token: token_id
            for token in learnt_tokens
            if (token_id := backend.token_to_id(token)) is not None
        }
        self.alphabet = Alphabet(backend, self.unknown_token_id, self.learnt_tokens)
        self._set_limit(max_length, keep)

    def _set_limit(self, max_length: int, keep: str, announce: bool = True) -> None:
        checks.check_integer("max_length", max_length, minimum=self.template.size(pair=False) + 1)
        checks.check_choice("keep", keep, KEEP)
        self.max_length = int(max_length)
        self.keep = keep
        self._announces = announce
        self._announced_truncation = False
        self._announced_scripts: set[str] = set()

    @classmethod
    def from_pretrained(
        cls, source: PathLike, *, revision: str | None = None, lowercase: bool | None = None
    ) -> "Tokenizer":
        """Loads the tokenizer of a preset, a Hub id, a checkpoint folder or a vocabulary file.

        Args:
            source: A file may be a WordPiece vocab.txt, a SentencePiece .model or a tokenizer.json.
            revision: A branch, tag or commit on the Hub.
            lowercase: Google's `do_lower_case`, for WordPiece and SentencePiece. The default is
                what the source's settings say, or else whether the vocabulary lacks capitals.
        """
        is_file = source not in PRESETS and (path := Path(source).expanduser()).is_file()
        repository = VocabularyFile(path) if is_file else Repository(source, revision)
        return cls.from_repository(repository, lowercase)

    @classmethod
    def train(
        cls,
        files: Any,
        *,
        kind: str = "wordpiece",
        vocabulary_size: int = 30000,
        lowercase: bool | None = None,
        max_length: int = 512,
        text_field: str = "text",
        encoding: str | None = None,
    ) -> "Tokenizer":
        """Learns a vocabulary from text files.

        Args:
            files, text_field, encoding: As for `pretraining_dataset`.
            kind: `"wordpiece"` (BERT), `"unigram"` (ALBERT) or byte-level `"bpe"` (RoBERTa).
            vocabulary_size: The most tokens, the special ones included.
            lowercase: Whether to ignore case and, except with BPE, accents. The default is to do
                so, except with BPE and in scripts that spell with marks, as Thai and Hindi do.
            max_length: The most tokens in a sequence.
        """
        # Imported here, because using a tokenizer needs none of the file readers.
        from bert_blocks.text.corpus import Corpus
        from bert_blocks.text.training import KINDS, needs_marks, train_backend

        checks.check_choice("kind", kind, KINDS)
        checks.check_integer("vocabulary_size", vocabulary_size)
        corpus = Corpus(files, "files", text_field, encoding)
        if lowercase is None:
            lowercase = kind != "bpe" and not needs_marks(corpus)
        return cls(train_backend(corpus, kind, vocabulary_size, lowercase), max_length=max_length)

    def save_pretrained(self, folder: PathLike) -> None:
        """Writes the files that `from_pretrained` and transformers read into `folder`."""
        for name, content in self.files().items():
            with atomic_path(join(folder, name)) as partial:
                partial.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

    def files(self, segments: bool = True) -> dict[str, Any]:
        """The contents of a folder's two JSON files. `segments` is whether the model reads them."""
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        settings: dict[str, Any] = {
            # transformers' generic class takes tokenizer.json as it is, where a family's own class
            # would rebuild the tokenizer and lose what training has changed.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": self.max_length,
            "model_input_names": inputs if segments else inputs[::2],
            "padding_side": "left" if self.pads_left else "right",
            "truncation_side": "left" if self.keep == "tail" else "right",
            **{f"{role}_token": token for role, token in self.special_tokens.items()},
        }
        if isinstance(normalizer := self.backend.normalizer, tokenizers.normalizers.BertNormalizer):
            settings["do_lower_case"] = normalizer.lowercase
        if isinstance(splitter := self.backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            settings["add_prefix_space"] = splitter.add_prefix_space
        whole = json.loads(self.backend.to_str())
        # With this key, readers ignore any added_tokens.json that another tokenizer left behind.
        settings["added_tokens_decoder"] = {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in whole["added_tokens"]
        }
        return {"tokenizer.json": whole, "tokenizer_config.json": settings}

    @classmethod
    def from_repository(cls, repository: Repository, lowercase: bool | None = None) -> "Tokenizer":
        if repository.folder and not isinstance(repository, VocabularyFile):
            path = vocabulary_in(repository.folder)
            repository = VocabularyFile(path) if path else repository
        with reading(f"the tokenizer's settings in {repository.name}"):
            backend, settings = read_tokenizer(repository, lowercase)
        with reading(f"the tokenizer of {repository.name}", anything=True):
            return cls(backend, **settings)

    def limited(
        self, max_length: int, keep: str | None = None, *, announce: bool = True
    ) -> "Tokenizer":
        """Returns a tokenizer with the same vocabulary and another length limit.

        With `announce=False`, it does not warn of truncated or unreadable texts.
        """
        other = copy.copy(self)
        other._set_limit(max_length, keep or self.keep, announce)
        return other

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """Inside it, truncated and unreadable texts get no warning. It is for made-up texts."""
        announces, self._announces = self._announces, False
        try:
            yield
        finally:
            self._announces = announces

    def rebuilt(self, file: Mapping[str, Any], learnt_tokens: Sequence[str] = ()) -> "Tokenizer":
        """Returns a tokenizer with the same settings, from a changed copy of its tokenizer.json."""
        return self._around(tokenizers.Tokenizer.from_str(json.dumps(file)), learnt_tokens)

    def with_pre_tokenizer(self, step: tokenizers.pre_tokenizers.PreTokenizer) -> "Tokenizer":
        """The result shares this one's vocabulary, since a multilingual one takes 300 MB."""
        old = self.backend
        new = tokenizers.Tokenizer(old.model)
        new.normalizer, new.pre_tokenizer = old.normalizer, step
        new.post_processor, new.decoder = old.post_processor, old.decoder
        new.add_tokens([token for _, token in sorted(old.get_added_tokens_decoder().items())])
        return self._around(new)

    def _around(
        self, backend: tokenizers.Tokenizer, learnt_tokens: Sequence[str] = ()
    ) -> "Tokenizer":
        settings = self._settings()
        settings["learnt_tokens"] = [*self.learnt_tokens, *learnt_tokens]
        return Tokenizer(backend, **settings).limited(self.max_length, announce=self._announces)

    @property
    def has_python_parts(self) -> bool:
        """Whether the backend has a custom component, which can be neither copied nor saved."""
        try:
            self.backend.to_str()
        except Exception:  # The tokenizers library raises nothing more specific.
            return True
        return False

    @property
    def vocabulary_size(self) -> int:
        return self.backend.get_vocab_size()

    @property
    def pad_token_id(self) -> int:
        """The id that pads a batch. GPT-2 has no padding token, and pads with its end token."""
        return self._id_for("pad", "eos") or 0

    @property
    def end_token_id(self) -> int | None:
        return self._id_for("eos", "sep")

    @property
    def pads_left(self) -> bool:
        """Whether padding comes first. XLNet needs that, to find its summary in the last column."""
        return self.template.summary_segment is not None

    @property
    def mask_token_id(self) -> int | None:
        return self._id_for("mask")

    @property
    def unknown_token_id(self) -> int | None:
        return self._id_for("unk")

    def _id_for(self, *roles: str) -> int | None:
        """The id of the special token in the first of these roles that has one."""
        tokens = filter(None, map(self.special_tokens.get, roles))
        return next(map(self.token_to_id, tokens), None)

    @property
    def added_token_ids(self) -> list[int]:
        """The ids of the ordinary tokens that were added or learnt after pretraining."""
        added = self.backend.get_added_tokens_decoder()
        ids = {token_id for token_id, token in added.items() if not token.special}
        return sorted(ids.union(self.learnt_tokens.values()))

    @property
    def special_token_ids(self) -> list[int]:
        added = self.backend.get_added_tokens_decoder()
        ids = {token_id for token_id, token in added.items() if token.special}
        return sorted(ids | {self._id_for(role) or 0 for role in self.special_tokens})

    def token_to_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self.backend.id_to_token(int(token_id))

    def __call__(
        self,
        texts: Any,
        text_pairs: str | Iterable[object] | None = None,
        *,
        sequence_length: int | None = None,
        return_offsets: bool = False,
        is_split_into_words: bool = False,
        return_word_ids: bool = False,
    ) -> dict[str, np.ndarray]:
        """Tokenizes strings or pairs, adding special tokens and padding to the longest.

        Args:
            texts: A string, a pair of strings, or a list of either.
            text_pairs: The second text of each pair, if `texts` holds the first ones.
            sequence_length: The length to pad to, and to truncate to if it is below `max_length`.
            return_offsets: Adds `offsets` `[B, L, 2]`: each token's start and end character, in
                its text, or in its word if words were given.
            is_split_into_words: Whether each text is a list of words rather than a string.
            return_word_ids: Adds `word_ids` `[B, L]`: the number of each token's word in its
                text, and -1 at special tokens and padding.

        Returns:
            `token_ids`, `padding_mask` and `segment_ids`, as int32 `[B, L]`.
        """
        if text_pairs is not None:
            texts = as_pairs(texts, text_pairs)
        cutter = self
        if sequence_length is not None:
            checks.check_integer("sequence_length", sequence_length, self.template.size(False) + 1)
            if (
                sequence_length < self.max_length
            ):  # Cutting is then asked for, and needs no warning.
                cutter = self.limited(sequence_length, announce=self._announces)
                cutter._announced_truncation = True
        if is_split_into_words:
            split = _split_word_lists(self.backend, texts)
            encodings = [self.template.join(*cutter.truncate(parts)) for parts in split]
        else:
            encodings = cutter.encode(as_texts(texts), offsets=return_offsets or return_word_ids)
        batch = self.pad(encodings, sequence_length)

        def stacked(arrays: list[np.ndarray | None], filler: int, empty: list[int]) -> np.ndarray:
            rows = list(map(np.asarray, arrays))
            return (
                pad(rows, filler, sequence_length, self.pads_left)
                if rows
                else np.zeros(empty, "int32")
            )

        if return_offsets:
            batch["offsets"] = stacked([e.offsets for e in encodings], 0, empty=[0, 0, 2])
        if return_word_ids:
            batch["word_ids"] = stacked([e.word_ids for e in encodings], -1, empty=[0, 0])
        return batch

    def pad(self, encodings: list[Encoding], length: int | None = None) -> dict[str, np.ndarray]:
        """Stacks encodings into a model's inputs."""
        if not encodings:
            names = ("token_ids", "padding_mask", "segment_ids")
            return {name: np.zeros((0, length or 0), "int32") for name in names}
        ids = [encoding.token_ids for encoding in encodings]
        segments = [e.token_ids[:0] if e.segment_ids is None else e.segment_ids for e in encodings]
        token_ids = pad(ids, self.pad_token_id, length, self.pads_left)
        return {
            "token_ids": token_ids,
            "padding_mask": pad([np.ones_like(row) for row in ids], 0, length, self.pads_left),
            "segment_ids": pad(segments, 0, token_ids.shape[1], self.pads_left),
        }

    def encode(self, texts: Sequence[Text], *, offsets: bool = False) -> list[Encoding]:
        """Returns each text's tokens with the special ones added, cut to `max_length`."""
        split = self.split(texts, offsets=offsets)
        return [self.template.join(*self.truncate(parts)) for parts in split]

    def truncate(self, parts: list[Encoding], keep: str | None = None) -> list[Encoding]:
        """Cuts one or two tokenized texts to leave room for the special tokens."""
        budget = self.max_length - self.template.size(pair=len(parts) == 2)
        if (length := sum(map(len, parts))) <= budget:
            return parts
        if budget < len(parts):
            raise ValueError(f"`max_length={self.max_length}` is too short for a pair.")
        self.announce_truncation(f"A text of {length} tokens was truncated")
        kept = pair_lengths(len(parts[0]), length - len(parts[0]), budget)
        return [
            shorten(part, count, keep or self.keep)
            for part, count in zip(parts, kept, strict=False)
        ]

    def announce_truncation(self, what: str) -> None:
        if self._announces and not self._announced_truncation:
            self._announced_truncation = True
            checks.announce(
                f"{what} to fit max_length={self.max_length}. `build_bert` takes `max_length` and "
                "`long_text` to change that. Further truncated texts will not be reported."
            )

    def _announce_unreadable(self, texts: list[str]) -> None:
        """Gives one warning if some texts are mostly unreadable, in a script not reported yet."""
        examples: dict[str, str] = {}
        for text in texts:
            shares = {} if text.isascii() else self.alphabet.unreadable_shares(text)
            if sum(shares.values()) > MOSTLY:
                examples.setdefault(max(shares, key=shares.__getitem__), text)
        if new := [script for script in examples if script not in self._announced_scripts]:
            self._announced_scripts.update(new)
            checks.announce(
                f"The model's vocabulary cannot read {examples[new[0]][:40]!r}: it becomes unknown "
                f"tokens or single letters, so its result means little. {advice(new[0])} Further "
                "texts like it will not be reported."
            )

    def split(self, texts: Sequence[Text], *, offsets: bool = False) -> Iterator[list[Encoding]]:
        """Yields the whole of each text's one or two parts, without special tokens."""
        encode = self.backend.encode_batch if offsets else self.backend.encode_batch_fast
        for chunk in _chunks(texts):
            # The backend refuses lone surrogates. U+FFFD is one character too, so offsets hold.
            strings = [SURROGATES.sub("\ufffd", part) for parts in chunk for part in parts]
            if self._announces and not self.allow_unreadable:
                self._announce_unreadable(strings)
            encoded = iter(encode(strings, add_special_tokens=False))
            for parts in chunk:
                yield [Encoding.from_backend(next(encoded), offsets) for _ in parts]

    def tokenize(self, text: str) -> list[str]:
        """Returns the tokens of one text as strings, without adding special ones."""
        (tokens,) = next(self.split([text]))
        return [str(self.id_to_token(token_id)) for token_id in tokens.token_ids]

    def decode(self, token_ids: Any, *, skip_special_tokens: bool = True) -> Any:
        """Turns ids `[L]` into a string, or ids `[B, L]` into a list of strings."""
        if len(token_ids) and np.ndim(token_ids[0]):
            return [self.decode(row, skip_special_tokens=skip_special_tokens) for row in token_ids]
        token_ids = np.asarray(token_ids, "int64")
        checks.check_ids("token_ids", token_ids, self.vocabulary_size)
        return self.backend.decode(token_ids.tolist(), skip_special_tokens=skip_special_tokens)

    def to_json(self) -> str:
        """Returns the tokenizer as the text that model files hold."""
        return json.dumps({"backend": json.loads(self.backend.to_str()), **self._settings()})

    def _settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, without those that are empty or false."""
        settings = {
            "special_tokens": self.special_tokens,
            "max_length": self.max_length,
            "keep": self.keep,
            "allow_unreadable": self.allow_unreadable,
            "learnt_tokens": list(self.learnt_tokens),
        }
        return {name: value for name, value in settings.items() if value}

    @classmethod
    def from_json(cls, text: str | bytes) -> "Tokenizer":
        with reading("the saved tokenizer", anything=True):
            settings = json.loads(text)
            backend = tokenizers.Tokenizer.from_str(json.dumps(settings.pop("backend")))
            check_numbering(backend)
            return cls(backend, **settings)

    def __repr__(self) -> str:
        kind = type(self.backend.model).__name__
        return f"<Tokenizer {kind}, {self.vocabulary_size} tokens, max_length={self.max_length}>"


def _chunks(texts: Sequence[Text]) -> Iterator[list[tuple[str, ...]]]:
    """Yields runs of texts of about `_CHARACTERS_PER_CHUNK`, each as its one or two strings."""
    chunk: list[tuple[str, ...]] = []
    characters = 0
    for text in texts:
        chunk.append((text,) if isinstance(text, str) else text)
        characters += sum(map(len, chunk[-1])) + 20  # Even an empty text takes memory.
        if characters >= _CHARACTERS_PER_CHUNK:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _split_word_lists(backend: tokenizers.Tokenizer, texts: Any) -> Iterator[list[Encoding]]:
    """As `Tokenizer.split`, for a list of words, a list of such lists, or a list of pairs."""
    rows = as_list(texts, "texts")
    if rows and isinstance(rows[0], str | bytes):
        rows = [rows]
    for index, row in enumerate(rows):
        row = as_list(row, f"texts[{index}]")
        is_pair = len(row) == 2 and all(isinstance(p, list | tuple | np.ndarray) for p in row)
        parts = as_word_lists(row if is_pair else [row], f"texts[{index}]")
        yield [_encode_words(backend, words) for words in parts]


def _encode_words(backend: tokenizers.Tokenizer, words: list[str]) -> Encoding:
    # Byte-level BPE spells the space before a word, so words get the one that they have in a text.
    splitter = backend.pre_tokenizer
    spaced = isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
    spaces = [spaced and index > 0 and bool(word) for index, word in enumerate(words)]
    if spaced and splitter.add_prefix_space:
        spaces = [False] * len(words)
    words = [" " * n + SURROGATES.sub("\ufffd", w) for n, w in zip(spaces, words, strict=True)]
    encoded = backend.encode(words, is_pretokenized=True, add_special_tokens=False)
    encoding = Encoding.from_backend(encoded, offsets=True)
    encoding.offsets = np.maximum(
        encoding.offsets - np.array(spaces, "int32")[encoding.word_ids, None], 0
    )
    return encoding


def _find_template(backend: tokenizers.Tokenizer) -> Template:
    """Reads the layout of special tokens from how the backend wraps a pair."""
    probe = backend.encode("a", "a")
    first, second = (
        [index for index, part in enumerate(probe.sequence_ids) if part == wanted]
        for wanted in (0, 1)
    )
    if not first or not second:
        raise ValueError("The tokenizer drops unknown text. Give its model an unknown token.")
    ids = tuple(probe.ids)
    return Template(
        start=ids[: first[0]],
        middle=ids[first[-1] + 1 : second[0]],
        end=ids[second[-1] + 1 :],
        second_segment=probe.type_ids[second[0]],
        summary_segment=None
        if probe.type_ids[-1] == probe.type_ids[second[0]]
        else probe.type_ids[-1],
    )
