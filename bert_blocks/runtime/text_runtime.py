"""Runs a file that takes text, on texts of any length.

One call reads as much text as fits the file's buffer. For a longer text, or for windows, the caller
has the file list the text's tokens part by part, chooses among them as the Keras model does, and
has the file run its network on the chosen ones. Both are asked for with `request`.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tokenizers

from bert_blocks.runtime.bundle import Settings
from bert_blocks.runtime.interpreter import Arrays, Runtime, further_inputs
from bert_blocks.tasks.shared.rejection import LABEL_OUTPUT
from bert_blocks.text.encoding import KEEP, Encoding, Template
from bert_blocks.text.inputs import Text
from bert_blocks.text.spans import SPAN_OUTPUTS, parts_of, utf8
from bert_blocks.text.tokenizer import Tokenizer

#: The first bytes of a request. No text starts so, because UTF-8 never has the byte 255.
MARKER = b"\xffids"
#: The output that lists the first `LISTED_TOKENS` tokens of the text in the buffer.
TOKENS_OUTPUT, LISTED_TOKENS = "text_tokens", 256
#: The outputs that a file adds to those of its network.
ADDED_OUTPUTS = (*SPAN_OUTPUTS, "truncated", TOKENS_OUTPUT)
TAKES_NO_IDS = 'This file takes text. For token ids, export with `inputs="ids"`.'
_MOST_BYTES_TO_LIST = 2048  # More would mostly be tokenized in vain, beyond `LISTED_TOKENS`.
_SPECIAL = -1  # Stands for the id of a special token, which the file adds by itself.
_ID, _START, _END, _BEGINS_WORD = range(4)  # The columns of an array of listed tokens.


def request(token_ids: Sequence[int] | np.ndarray, text: str = "") -> bytes:
    """A buffer's content that has the network read `token_ids`, and lists the tokens of `text`."""
    return MARKER + np.array([len(token_ids), *token_ids], "<i4").tobytes() + utf8(text)


@dataclasses.dataclass(slots=True)
class RawText(Encoding):
    """Takes the place of a text's tokens in a batch, where the file will tokenize it."""

    text: Text = ""


class TextRuntime(Runtime):
    """Makes single calls to a file that takes text, as an app does."""

    takes_batches = False

    def __init__(self, content: bytes, threads: int = 1) -> None:
        super().__init__(content, threads)
        self._names = sorted(self._shapes.keys() - self.further.keys())
        self.max_bytes: int = self._shapes["text"][0]
        self.blank = [("",) * len(self._names)]

    def read(self, text: str | tuple[str, ...], further: Arrays | None = None) -> Arrays:
        """The outputs for a text or a pair, of which only the start may fit the buffers."""
        return self._read_bytes([utf8(part) for part in parts_of(text)], further)

    def read_tokens(self, parts: Sequence[np.ndarray], further: Arrays | None = None) -> Arrays:
        """The outputs for the ids of a text, or of each text of a pair, without special tokens."""
        return self._read_bytes([request(token_ids) for token_ids in parts], further)

    def list_tokens(self, text: str) -> np.ndarray:
        """A row for each of the text's first tokens: id, start, end, and its word's number."""
        contents = [request([], text), *[request([])] * (len(self._names) - 1)]
        rows = self._read_bytes(contents)[TOKENS_OUTPUT].T
        return rows[rows[:, _ID] >= 0]

    def _read_bytes(self, contents: list[bytes], further: Arrays | None = None) -> Arrays:
        """Without `further`, any such inputs are zeros, as when only the tokens are wanted."""
        if len(contents) != len(self._names):
            raise ValueError(
                f"This file takes {'pairs' if len(self._names) == 2 else 'single texts'}. To "
                "change that, export it again with `sample_texts` of the other kind."
            )
        size = self.max_bytes
        buffers = [np.frombuffer(data[:size].ljust(size, b"\0"), "uint8") for data in contents]
        zeros = {name: np.zeros((1, *x.shape), x.dtype) for name, x in self.further.items()}
        return self(dict(zip(self._names, buffers, strict=True)) | (further or zeros))


class FileTokenizer(Tokenizer):
    """Gives a task the tokens that a file makes. The vocabulary stays inside the file."""

    def __init__(self, runtime: TextRuntime, settings: Settings) -> None:
        no_vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
        long_text = settings.options["long_text"]
        keep = long_text if long_text in KEEP else "head"
        super().__init__(no_vocabulary, max_length=settings.max_length, keep=keep)
        self._runtime = runtime
        if settings.template is not None:
            real = Template(**settings.template)
            # With the special tokens and the second text marked, `text_ids` can take a row apart.
            start, middle, end = ((_SPECIAL,) * len(ids) for ids in real[:3])
            self.template = Template(start, middle, end, 1, real.summary_segment)

    def encode(self, texts: Sequence[Text], *, offsets: bool = False) -> list[Encoding]:
        """Leaves the texts whole, since most need only one call, in which the file cuts them."""
        return [RawText(np.array([_SPECIAL]), text=text) for text in texts]

    def split(self, texts: Sequence[Text], *, offsets: bool = False) -> Iterator[list[Encoding]]:
        for text in texts:
            yield [self._tokenize_in_parts(part) for part in parts_of(text)]

    def text_ids(self, row: Encoding) -> list[np.ndarray]:
        """The ids of the one or two texts that `template.join` made `row` of."""
        is_text = row.token_ids != _SPECIAL
        # XLNet's single texts have segment ids too, but fewer special tokens than a pair.
        if row.segment_ids is None or (~is_text).sum() < self.template.size(pair=True):
            return [row.token_ids[is_text]]
        return [row.token_ids[is_text & (row.segment_ids == segment)] for segment in (0, 1)]

    def _tokenize_in_parts(self, text: str) -> Encoding:
        """The parts overlap, because the tokens next to a cut may differ from the whole text's."""
        size = min(self._runtime.max_bytes - len(request([])) - 1, _MOST_BYTES_TO_LIST)
        # Later parts cannot change the `settled` tokens. Only the `recent` ones are searched for
        # the overlap, so that the time stays linear in the text's length.
        settled, recent, begin = [], np.zeros((0, 4), "int32"), 0
        while True:
            part = utf8(text[begin : begin + size])[:size].decode(errors="ignore")
            found = self._runtime.list_tokens(part)
            found[:, [_START, _END]] += begin
            found[:, _BEGINS_WORD] = np.diff(found[:, _BEGINS_WORD], prepend=-1) != 0
            recent = _splice(recent, found, begin)
            if len(found) < LISTED_TOKENS and begin + len(part) == len(text):
                break
            reach = found[-1, _END] if len(found) == LISTED_TOKENS else begin + len(part)
            begin = _next_begin(found, begin, int(reach))
            count = np.searchsorted(recent[:, _END], begin)
            settled.append(recent[:count])
            recent = recent[count:]
        tokens = np.concatenate([*settled, recent])
        word_ids = np.cumsum(tokens[:, _BEGINS_WORD], dtype="int32") - 1
        return Encoding(tokens[:, _ID], offsets=tokens[:, [_START, _END]], word_ids=word_ids)


def _next_begin(tokens: np.ndarray, begin: int, reach: int) -> int:
    """The character at which to begin the next part, given the tokens from `begin` to `reach`.

    It is three quarters of the way, moved back to the start of its word. In a word that fills the
    part, as a Chinese paragraph may, it is moved back only to the start of its token.
    """
    target = begin + max((reach - begin) * 3 // 4, 1)
    before, after = np.split(tokens, [np.searchsorted(tokens[:, _START], target, "right")])
    word_goes_on = len(after) and not after[0, _BEGINS_WORD]
    if not len(before) or (before[-1, _END] <= target and not word_goes_on):
        return target
    word_start = before[before[:, _BEGINS_WORD] > 0][-1, _START]
    return next(int(place) for place in (word_start, before[-1, _START], target) if place > begin)


def _splice(earlier: np.ndarray, later: np.ndarray, begin: int) -> np.ndarray:
    """Joins the tokens of two overlapping parts, of which the later begins at `begin`."""
    rows = {tuple(token[:_BEGINS_WORD]): row for row, token in enumerate(earlier.tolist())}
    later_rows = {tuple(token[:_BEGINS_WORD]): row for row, token in enumerate(later.tolist())}
    if shared := [token for token in later_rows if token in rows]:
        middle = shared[len(shared) // 2]  # The farthest from both cuts.
        return np.concatenate([earlier[: rows[middle] + 1], later[later_rows[middle] + 1 :]])
    earlier = earlier[earlier[:, _START] < begin]
    if len(earlier):  # One token runs through the overlap, such as a very long unknown word.
        is_inside = later[:, _START] < earlier[-1, _END]
        earlier[-1, _END] = later[is_inside, _END].max(initial=earlier[-1, _END])
        later = later[~is_inside]
    return np.concatenate([earlier, later])


class AnyLengthRuntime(TextRuntime):
    """Runs the rows that a task has made with `tokenizer`."""

    def __init__(self, content: bytes, threads: int, settings: Settings) -> None:
        super().__init__(content, threads)
        self.tokenizer, self._settings = FileTokenizer(self, settings), settings

    def run(self, encodings: list[Encoding], targets: list[Encoding] | None = None) -> Arrays:
        (row,), further = encodings, further_inputs(encodings)
        if not isinstance(row, RawText):
            if (row.token_ids == _SPECIAL).sum() < self.tokenizer.template.size(pair=False):
                raise ValueError(TAKES_NO_IDS)
            outputs = self.read_tokens(self.tokenizer.text_ids(row), further)
        elif all(len(utf8(part)) < self.max_bytes for part in parts_of(row.text)):
            outputs = self.read(row.text, further)
            if outputs["truncated"]:
                self.tokenizer.announce_truncation("A text was truncated")
        else:
            (parts,) = self.tokenizer.split([row.text])
            outputs = self.read_tokens(
                [x.token_ids for x in self.tokenizer.truncate(parts)], further
            )
        return network_outputs(outputs, self._settings)


def network_outputs(outputs: Arrays, settings: Settings) -> Arrays:
    """Leaves out what the file's own tokenizing and decoding have added."""
    # Only a classifier's file adds a label, so a user's own model may have an output of that name.
    added = ADDED_OUTPUTS if settings.threshold is None else (*ADDED_OUTPUTS, LABEL_OUTPUT)
    return {name: values for name, values in outputs.items() if name not in added}
