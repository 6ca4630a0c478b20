"""What MediaPipe's text tasks need from a file, and where they would depart from the model.

MediaPipe lowercases ASCII, splits with a WordPiece vocabulary or a SentencePiece model, and wraps
the result as `[CLS] text [SEP]`.
"""

import json
import unicodedata
from typing import Any

from bert_blocks.quiet import quiet
from bert_blocks.tasks import Task
from bert_blocks.text.symbols import keeps_symbols_apart
from bert_blocks.text.tokenizer import Tokenizer

VOCABULARY_FILE = "vocab.txt"
SENTENCEPIECE_FILE = "sentencepiece.model"

_OTHER_WAY = 'run a file from `inputs="text"` in LiteRT'
_LAST_LETTER = 0x1FFFF  # Beyond lie only rare ideographs, tags and private characters.


def tokenizer_files(tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """The tokenizer in a form that MediaPipe reads. Without one it refuses the file."""
    if tokenizer is None:
        return {}
    start, end = tokenizer.token_to_id("[CLS]"), tokenizer.token_to_id("[SEP]")
    if (tokenizer.template.start, tokenizer.template.end) != ((start,), (end,)):
        return {}
    spec = json.loads(tokenizer.backend.to_str())
    match spec["model"]:
        case {"type": "WordPiece", "continuing_subword_prefix": "##", "unk_token": "[UNK]"}:
            count = max(tokenizer.backend.get_vocab().values()) + 1
            # A line's number is its id, so a gap or a token with a line break needs a stand-in.
            tokens = (tokenizer.id_to_token(number) or "" for number in range(count))
            lines = (token if token and "\n" not in token else "[unused]" for token in tokens)
            return {VOCABULARY_FILE: "".join(f"{line}\n" for line in lines).encode()}
        case {"type": "Unigram", "unk_id": int()} if "Metaspace" in str(spec["pre_tokenizer"]):
            return {SENTENCEPIECE_FILE: _sentencepiece(tokenizer, spec)}
    return {}


def _sentencepiece(tokenizer: Tokenizer, spec: dict[str, Any]) -> bytes:
    """Generates a SentencePiece model. A published one neither lowercases nor strips accents."""
    import sentencepiece
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    special = set(tokenizer.special_token_ids)
    for number, (piece, score) in enumerate(spec["model"]["vocab"]):
        entry = proto.pieces.add(piece=piece, score=score)
        if number in special or number == spec["model"]["unk_id"]:
            entry.type = entry.UNKNOWN if number == spec["model"]["unk_id"] else entry.CONTROL
    known = set().union(*(piece for piece, _ in spec["model"]["vocab"]), " ")
    rules = _rules(tokenizer, known)
    with quiet():
        normalizer = sentencepiece.SentencePieceNormalizer(norm_map=rules)
    compiled = type(proto.normalizer_spec).FromString(normalizer.serialized_normalizer_spec())
    proto.normalizer_spec.precompiled_charsmap = compiled.precompiled_charsmap
    return proto.SerializeToString()


def _rules(tokenizer: Tokenizer, known: set[str]) -> list[tuple[str, str]]:
    """What the tokenizer's normalizer makes of each character, and of ALBERT's doubled quotes."""
    characters = map(chr, range(1, _LAST_LETTER))
    sources = [c for c in characters if unicodedata.category(c) not in ("Cn", "Co", "Cs")]
    rules = []
    for source in [*sources, "``", "''"]:
        result = "".join(" " if c.isspace() else c for c in _normalize(tokenizer, source))
        stays_unknown = result and known.isdisjoint(source + result)
        if result != source and not stays_unknown:
            rules.append((source, result))
    return rules


def _normalize(tokenizer: Tokenizer, text: str) -> str:
    normalizer = tokenizer.backend.normalizer
    return text if normalizer is None else normalizer.normalize_str(text)


def advice(
    task: Task, tokenizer: Tokenizer | None, files: dict[str, bytes], pairs: bool, cuts_alike: bool
) -> tuple[str | None, list[str]]:
    """Returns the MediaPipe task that runs the file as the model would, and what to beware of.

    `cuts_alike` is whether MediaPipe would keep the same part of a long text as the model.
    """
    if tokenizer is None:
        return None, ["The model has no tokenizer, so the file takes token ids only."]
    if task.mediapipe is None:
        obstacle = f"has no task for {task.name}"
    elif not {VOCABULARY_FILE, SENTENCEPIECE_FILE} & set(files):
        kind = type(tokenizer.backend.model).__name__
        obstacle = f"cannot reproduce this {kind} tokenizer and its special tokens"
    elif _normalize(tokenizer, "A") != _normalize(tokenizer, "a"):
        obstacle = "lowercases text but this model is cased, so its answers would differ"
    elif not all(token.special for token in tokenizer.backend.get_added_tokens_decoder().values()):
        obstacle = "does not find added tokens as this model does, so its answers would differ"
    elif pairs:
        obstacle = "takes single texts but `sample_texts` holds pairs"
    else:
        limits = ["takes single texts, not pairs"]
        if VOCABULARY_FILE in files and _normalize(tokenizer, "É") != "É":
            accents = " and strip accents" * (_normalize(tokenizer, "É") == "e")
            limits.append(f"normalizes only ASCII, so lowercase{accents} in other text first")
        if keeps_symbols_apart(tokenizer):
            limits.append(
                "reads a word that touches an emoji as unknown, so put spaces around emoji"
            )
        if not cuts_alike:
            limits.append("shortens long text differently from the model")
        return task.mediapipe, [f"MediaPipe {'; it '.join(limits)}. Otherwise, {_OTHER_WAY}."]
    return None, [f"MediaPipe {obstacle}. In an app, {_OTHER_WAY}."]
