"""Reads a checkpoint's tokenizer. Its files decide the kind, not the model's family."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from keras_bert_blocks.hub import Repository

_USUAL_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "eos": ("<|endoftext|>",),
    "mask": ("[MASK]", "<mask>"),
}
_MATCHING_RULES = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NO_LIMIT = 1_000_000  # transformers writes a huge number when it does not know the length.

Settings = dict[str, Any]


def read_tokenizer(repository: Repository) -> tuple[tokenizers.Tokenizer, Settings]:
    """Returns the backend and the other arguments of `Tokenizer`."""
    settings = repository.read_json("tokenizer_config.json") or {}
    if path := repository.find("tokenizer.json"):
        backend = _parse(path, lambda file: tokenizers.Tokenizer.from_file(str(file)))
    else:
        settings = (repository.read_json("special_tokens_map.json") or {}) | settings
        backend = _from_older_files(repository, settings)
    _apply_text_settings(backend, settings)
    model = repository.read_json("config.json") or {}
    backend = _within_table(backend, model.get("vocab_size"))
    length = settings.get("model_max_length", settings.get("max_len")) or _NO_LIMIT
    if length >= _NO_LIMIT and model.get("model_type") in ("bart", "gpt2"):
        length = model.get("max_position_embeddings", model.get("n_positions", 1024))
    return backend, {
        "special_tokens": _named_tokens(settings),
        "max_length": int(length) if length < _NO_LIMIT else 512,
        "keep": "tail" if settings.get("truncation_side") == "left" else "head",
    }


def _within_table(backend: tokenizers.Tokenizer, rows: int | None) -> tokenizers.Tokenizer:
    """bart-large-cnn's table lacks the row of `<mask>`, which is then ordinary text."""
    if rows is None or backend.token_to_id("<mask>") != rows:
        return backend
    files = json.loads(backend.to_str())
    files["added_tokens"] = [token for token in files["added_tokens"] if token["id"] != rows]
    if isinstance(vocabulary := files["model"]["vocab"], dict):
        vocabulary.pop("<mask>", None)
    return tokenizers.Tokenizer.from_str(json.dumps(files))


def find_special_tokens(backend: tokenizers.Tokenizer, named: Mapping[str, str]) -> dict[str, str]:
    """Returns the token for each role that the vocabulary can fill."""
    found: dict[str, str] = {}
    for role, spellings in _USUAL_SPELLINGS.items():
        for token in (named.get(role), *spellings):
            if token and backend.token_to_id(token) is not None:
                found.setdefault(role, token)
    return found


def _named_tokens(settings: Settings) -> dict[str, str]:
    tokens = {role: settings.get(f"{role}_token") for role in _USUAL_SPELLINGS}
    return {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in tokens.items()
        if token
    }


def _parse(path: Path, read: Callable[..., Any], *arguments: Any) -> tokenizers.Tokenizer:
    try:
        return read(path, *arguments)
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise ValueError(f"Cannot read the tokenizer file {path}: {error}") from error


def _from_older_files(repository: Repository, settings: Settings) -> tokenizers.Tokenizer:
    if path := repository.find("vocab.txt"):
        backend = _parse(path, _wordpiece, settings)
    elif (path := repository.find("vocab.json")) and (merges := repository.find("merges.txt")):
        backend = _parse(path, _byte_level_bpe, merges)
    elif path := repository.find("spiece.model") or repository.find("sentencepiece.bpe.model"):
        backend = _parse(path, _sentencepiece, settings)
    else:
        raise FileNotFoundError(
            f"{repository.name} has no tokenizer: none of tokenizer.json, vocab.txt, vocab.json "
            "with merges.txt, spiece.model or sentencepiece.bpe.model. Pass `tokenizer=`."
        )
    special = find_special_tokens(backend, _named_tokens(settings))
    wraps_texts = {"cls", "sep"} <= special.keys()
    if not wraps_texts and "eos" not in special:
        raise ValueError(f"{path} lacks [CLS] and [SEP], or <s> and </s>. Is it cut short?")
    byte_level = isinstance(backend.model, models.BPE)
    # Byte-level BPE keeps a word's leading space in the word, so the mask stands for both.
    backend.add_special_tokens(
        [
            AddedToken(
                token,
                lstrip=(byte_level or "<cls>" in special.values()) and role == "mask",
                normalized=False,
            )
            for role, token in special.items()
        ]
    )
    _add_recorded_tokens(backend, repository, settings)
    if wraps_texts:
        backend.post_processor = _post_processor(backend, special["cls"], special["sep"], settings)
    return backend


def _add_recorded_tokens(
    backend: tokenizers.Tokenizer, repository: Repository, settings: Settings
) -> None:
    added = repository.read_json("added_tokens.json") or {}
    recorded = {token_id: {"content": token} for token, token_id in added.items()}
    recorded |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    for token_id, token in sorted(recorded.items()):
        rules = {name: token[name] for name in _MATCHING_RULES if name in token}
        backend.add_tokens([AddedToken(token["content"], **rules)])
        if backend.token_to_id(token["content"]) != token_id:
            raise ValueError(
                f"{repository.name} gives the added token {token['content']!r} id {token_id}, "
                "which does not fit its vocabulary file."
            )


def _post_processor(backend: tokenizers.Tokenizer, cls: str, sep: str, settings: Settings) -> Any:
    start, end = ((token, backend.token_to_id(token) or 0) for token in (cls, sep))
    if cls == "<cls>":  # XLNet.
        return processors.TemplateProcessing(
            single=f"$A {sep} {cls}:2",
            pair=f"$A {sep} $B:1 {sep}:1 {cls}:2",
            special_tokens=[start, end],
        )
    if cls != "<s>":
        return processors.BertProcessing(end, start)
    return processors.RobertaProcessing(
        end,
        start,
        trim_offsets=isinstance(backend.model, models.BPE),
        add_prefix_space=bool(settings.get("add_prefix_space")),
    )


def _apply_text_settings(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Where the two files disagree, transformers follows tokenizer_config.json."""
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = settings.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = settings.get("strip_accents", normalizer.strip_accents)
        normalizer.handle_chinese_chars = settings.get(
            "tokenize_chinese_chars", normalizer.handle_chinese_chars
        )
    if isinstance(splitter := backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = settings.get("add_prefix_space", splitter.add_prefix_space)


def _wordpiece(path: Path, settings: Settings) -> tokenizers.Tokenizer:
    # Not `splitlines`: some vocabularies hold U+2028 as a token.
    tokens = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    unknown = _named_tokens(settings).get("unk", "[UNK]")
    if unknown not in tokens:
        raise ValueError(f"it lacks the unknown token {unknown}")
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=not _is_cased(tokens))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _is_cased(tokens: list[str]) -> bool:
    """For checkpoints that do not say. Even uncased vocabularies have a few stray capitals."""
    capitalized = sum(token.lstrip("▁")[:1].isupper() for token in tokens)
    return capitalized > len(tokens) / 100


def _byte_level_bpe(vocabulary: Path, merges: Path) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(path: Path, settings: Settings) -> tokenizers.Tokenizer:
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise ValueError("only unigram SentencePiece models can be read without tokenizer.json")
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    tokens = [token for token, _ in pieces]
    unknown_id = proto.trainer_spec.unk_id
    steps: list[Any] = []
    if "[CLS]" in tokens or "<cls>" in tokens:
        # ALBERT's and XLNet's own code cleans the text, and splits a comma from a digit.
        pieces = [(t, score - 100 if re.search(r"\d,$", t) else score) for t, score in pieces]
        steps += [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
        if not settings.get("keep_accents"):
            steps += [normalizers.NFKD(), normalizers.StripAccents()]
        if settings.get("do_lower_case", not _is_cased(tokens)):
            steps.append(normalizers.Lowercase())
    elif tokens[:3] == ["<unk>", "<s>", "</s>"] and "<pad>" not in tokens:
        # XLM-R was trained with fairseq, which numbers the special tokens its own way.
        special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        pieces, unknown_id = [*special, *pieces[3:], ("<mask>", 0.0)], 3
    if character_map := proto.normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(character_map))
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unknown_id))
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Metaspace()
    return backend
