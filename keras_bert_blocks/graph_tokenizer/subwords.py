"""WordPiece, unigram and BPE, on all the words of a text at once.

Each returns where its tokens begin, and at those places their ids.
"""

import json

import numpy as np

from keras_bert_blocks.graph_tokenizer import arrays, characters
from keras_bert_blocks.graph_tokenizer.arrays import Array, following, previous, where
from keras_bert_blocks.graph_tokenizer.characters import spelled
from keras_bert_blocks.graph_tokenizer.normalizers import Spec
from keras_bert_blocks.graph_tokenizer.pre_tokenizers import Words
from keras_bert_blocks.graph_tokenizer.tables import Trie, look_up, take

_UNKNOWN_PENALTY = 10.0  # What the library takes from the lowest score for an unknown character.
_NEVER = 2**30  # A rank or a cost that loses to every real one.
# A search takes quadratic time, so an unbroken run of more characters or bytes is taken in parts.
_LONGEST_RUN = 1024


def split_into_tokens(words: Words, spec: Spec) -> tuple[Words, Array, Array]:
    """Returns the words, where their tokens begin, and the ids at those places.

    The words may have lost characters, since BPE without an unknown token drops those it lacks.
    """
    match spec:
        case {"type": "WordPiece"} if spec["unk_token"] in spec["vocab"]:
            return words, *_wordpiece(words, spec)
        case {"type": "Unigram", "unk_id": int(), "byte_fallback": False}:
            return words, *_unigram(words, spec)
        case {"type": "BPE", "byte_fallback": False, "ignore_merges": False}:
            options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk")
            if not any(spec[option] for option in options):
                if spec["unk_token"] is None:
                    singles = [token for token in spec["vocab"] if len(token) == 1]
                    is_known = characters.is_among(words.text.points, singles)
                    words = words.without(~(is_known | words.text.is_special))
                return words, *_bpe(words, spec)
    settings = {name: value for name, value in spec.items() if name not in ("vocab", "merges")}
    raise characters.unsupported("model", json.dumps(settings, ensure_ascii=False))


def _wordpiece(words: Words, spec: Spec) -> tuple[Array, Array]:
    """Finds the longest piece at every position, and follows them from the start of each word."""
    points, begins = words.text.points, words.begins
    trie = Trie({spelled(token): number for token, number in spec["vocab"].items()})
    roots = where(begins, Trie.ROOT, trie.node(spelled(spec["continuing_subword_prefix"])))
    ids, stops = trie.longest(points, begins, roots)
    last, is_missing = arrays.size(points) - 1, ids < 0
    firsts = arrays.follow(begins, where(is_missing | begins[stops], last, stops), last)

    # A word is unknown if it is too long, or if a piece of it is missing.
    longest = spec["max_input_chars_per_word"]
    numbers, costs = begins.cumsum() - 1, where(firsts & is_missing, longest + 1, 1)
    fails = arrays.add_at(numbers, costs, points.shape)[numbers] > longest
    return begins | (firsts & ~fails), where(fails, spec["vocab"][spec["unk_token"]], ids)


def _in_parts(begins: Array) -> Array:
    """Adds a beginning after every `_LONGEST_RUN` characters of an unbroken run."""
    return (arrays.positions(begins) - arrays.last_where(begins)) % _LONGEST_RUN == 0


def _unigram(words: Words, spec: Spec) -> tuple[Array, Array]:
    """The Viterbi search, a character of every run at a time. No piece reaches across two runs.

    A run has a column for each length that a piece ending here can have, the longest first. It
    holds that piece's node in the trie, and the best score of all that comes before the piece.
    """
    points, unknown = words.text.points, spec["unk_id"]
    trie = Trie({spelled(token): number for number, (token, _) in enumerate(spec["vocab"])})
    width = max(2, *(len(token) for token, _ in spec["vocab"]))
    # Integers add exactly, so a tie such as "0" "00" against "00" "0" stays one. They cannot
    # overflow, because scores are kept relative to the latest.
    scores = np.array([score for _, score in spec["vocab"]])
    scores = np.array([scores.min() - _UNKNOWN_PENALTY, *scores])
    scores = np.rint(scores * 2 ** np.floor(np.log2(_NEVER / 2 / width / np.abs(scores).max())))

    everywhere, last = arrays.positions(points), arrays.size(points) - 1
    reaches = arrays.maximum(trie.longest(points, words.begins)[1] - 1, everywhere)
    ended = arrays.add_at(reaches, reaches >= 0, points.shape).cumsum()
    begins = _in_parts((previous(ended) == everywhere) | (everywhere == 0))
    labels, is_single = trie.labels(points), np.arange(width) == width - 1

    def advance(at: Array, nodes: Array, before: Array, found: Array) -> list[Array]:
        nodes, rows = trie.step(nodes, labels[at][:, None]), arrays.positions(at)
        pieces = trie.values(nodes)
        totals = where((pieces >= 0) | is_single, before + take(scores, pieces + 1), -2 * _NEVER)
        best, total = totals.argmax(), totals.max()[:, None]
        # One number holds the best piece that ends here, and its length less one.
        piece = (pieces.reshape(-1)[rows * width + best] + 1) * width + (width - 1 - best)
        after, zeros = arrays.minimum(at + 1, last), total * 0
        # Runs that have ended drop out. The last boundary stays, so that no array is empty.
        going = arrays.flatnonzero(~begins[after] | (at == last))
        return [
            after[going],
            arrays.concatenate([nodes[:, 1:], zeros + Trie.ROOT])[going],
            arrays.concatenate([before[:, 1:] - total, zeros])[going],
            found + arrays.add_at(at, where(at < last, piece, 0), found.shape),
        ]

    starts = arrays.flatnonzero(begins)
    blank = starts[:, None] * np.zeros(width, "int32")
    state = starts, blank + is_single * Trie.ROOT, blank, points * 0
    found = arrays.loop(lambda at, *_: arrays.size(at) > 1, advance, *state)[-1]

    firsts = everywhere - found % width  # Go back from the end of each run.
    ends = arrays.follow(following(begins), where(begins[firsts], 0, firsts - 1), 0)
    ids = where(found < width, unknown, found // width - 1)[arrays.next_where(ends)]
    is_unknown = ids == unknown
    return words.begins | (previous(ends) & ~(is_unknown & previous(is_unknown))), ids


def _bpe(words: Words, spec: Spec) -> tuple[Array, Array]:
    """In each round, every word merges its pair of the lowest rank wherever it occurs."""
    points, vocabulary = words.text.points, spec["vocab"]
    pairs = {(vocabulary[a], vocabulary[b]): rank for rank, (a, b) in enumerate(spec["merges"])}
    merges = Trie(pairs)
    merged = [0, *(vocabulary[a + b] for a, b in spec["merges"])]
    singles = {ord(token): number + 1 for token, number in vocabulary.items() if len(token) == 1}
    ids = look_up(list(singles), list(singles.values()), points) - 1
    ids = where(ids < 0, vocabulary.get(spec["unk_token"], 0), ids)

    def merge(ids: Array, at: Array, begins: Array, found: Array) -> tuple[Array, ...]:
        labels, numbers = merges.labels(ids), begins.cumsum() - 1
        ranks = merges.values(merges.step(merges.step(Trie.ROOT, labels), following(labels)))
        ranks = where((ranks < 0) | following(begins), _NEVER, ranks)
        best = arrays.segment_min(ranks, numbers)[numbers]
        is_done = best == _NEVER
        # Of overlapping pairs, as in "aaa", every second one merges.
        wins = (arrays.positions(at) - arrays.last_where(is_done | (ranks != best))) % 2 == 1
        # Finished words drop out. The outer boundaries stay.
        going = arrays.flatnonzero(~(is_done | previous(wins)) | (at == 0) | (at == at[-1:]))
        return (
            where(wins, take(merged, where(wins, ranks + 1, 0)), ids)[going],
            at[going],
            begins[going],
            found + arrays.add_at(at, where(is_done, ids + 1, 0), found.shape),
        )

    state = ids, arrays.positions(points), _in_parts(words.begins), points * 0
    found = arrays.loop(lambda ids, *_: arrays.size(ids) > 2, merge, *state)[-1]
    return words.begins | (found > 0), found - 1
