"""Reads a checkpoint's tokenizer. Its files decide the kind, not the model's family."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from bert_blocks.storage.damage import reading
from bert_blocks.storage.hub import Repository
from bert_blocks.text import tokenizer_settings
from bert_blocks.text.tokenizer_settings import Settings

_USUAL_SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "eos": ("<|endoftext|>",),
    "mask": ("[MASK]", "<mask>"),
}
_MAX_UNUSED_IDS = 1_000_000
_NO_LIMIT = 1_000_000  # transformers writes a huge number when it does not know the length.


def read_tokenizer(
    repository: Repository, lowercase: bool | None = None
) -> tuple[tokenizers.Tokenizer, Settings]:
    """Returns the backend and the other arguments of `Tokenizer`."""
    model = repository.read_json("config.json") or {}
    settings = tokenizer_settings.read_settings(repository, model)
    if lowercase is not None:
        settings["do_lower_case"] = lowercase
    if whole := repository.find("tokenizer.json"):
        backend = _parse(whole, lambda file: tokenizers.Tokenizer.from_file(str(file)))
        if backend.truncation:
            settings.setdefault("truncation_side", backend.truncation["direction"])
        backend.no_truncation()
        backend.no_padding()
    else:
        backend = _from_older_files(repository, settings, model)
    rules = tokenizer_settings.find_rules(backend, settings, model, repository.name)
    tokenizer_settings.add_recorded_tokens(backend, repository, settings)
    if rules == "as it is" and not whole:
        rules = None
    is_rebuilt = not whole or rules not in (None, "as it is")
    special = list(tokenizer_settings.named_tokens(settings).values())
    if is_rebuilt:
        special = _with_usual_tokens(backend, settings)
    tokenizer_settings.add_special_tokens(
        backend, special, model.get("vocab_size"), repository.name
    )
    if is_rebuilt:
        _set_roles(backend, settings, rules, repository.name)
    if rules != "as it is":
        tokenizer_settings.apply_text_settings(backend, settings, rules)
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
    """Makes `<mask>` ordinary text if the model has no row for it, as bart-large-cnn has none."""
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


def check_numbering(backend: tokenizers.Tokenizer) -> None:
    """Refuses huge gaps between ids, since saving a tokenizer walks every id up to the highest."""
    ids = backend.get_vocab().values()
    if max(ids, default=0) > len(ids) + _MAX_UNUSED_IDS:
        raise ValueError(f"it has {len(ids)} tokens, but ids up to {max(ids)}")


def _named_tokens(settings: Settings) -> dict[str, str]:
    return {role: t.content for role, t in tokenizer_settings.named_tokens(settings).items()}


def _parse(path: Path, read: Callable[..., Any], *arguments: Any) -> tokenizers.Tokenizer:
    with reading(f"the tokenizer file {path}", anything=True):
        backend = read(path, *arguments)
        check_numbering(backend)
        return backend


def _from_older_files(
    repository: Repository, settings: Settings, model: Settings
) -> tokenizers.Tokenizer:
    if path := repository.find("vocab.txt"):
        return _parse(path, _wordpiece, settings)
    if (path := repository.find("vocab.json")) and (merges := repository.find("merges.txt")):
        return _parse(path, _byte_level_bpe, merges)
    layout = tokenizer_settings.pieces_layout(settings, model)
    if layout == "deberta-v2" and (path := repository.find("spm.model")):
        settings.setdefault("mask_token", "[MASK]")  # v3's file lacks it.
        return _parse(path, _deberta_pieces, settings)
    if path := repository.find("spiece.model") or repository.find("sentencepiece.bpe.model"):
        return _parse(path, _sentencepiece, layout)
    raise FileNotFoundError(
        f"{repository.name} has no tokenizer: none of tokenizer.json, vocab.txt, vocab.json "
        "with merges.txt, spiece.model, sentencepiece.bpe.model or DeBERTa's spm.model. "
        "Pass `tokenizer=`."
    )


def _with_usual_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> list[AddedToken]:
    """The named special tokens, and the vocabulary's own for the roles that are left."""
    tokens = tokenizer_settings.named_tokens(settings)
    usual = find_special_tokens(backend, {})
    if usual.get("cls") == "<cls>":  # XLNet has four more special tokens.
        more = ("<s>", "</s>", "<eop>", "<eod>")
        usual |= {token: token for token in more if backend.token_to_id(token) is not None}
    for role, token in usual.items():
        tokens.setdefault(role, AddedToken(token, special=True))
    # Byte-level BPE keeps a word's leading space in the word, so the mask stands for both.
    takes_space = isinstance(backend.model, models.BPE) or usual.get("cls") == "<cls>"
    if takes_space and "mask" in tokens and not isinstance(settings.get("mask_token"), dict):
        tokens["mask"] = AddedToken(tokens["mask"].content, lstrip=True, special=True)
    return list(tokens.values())


def _set_roles(
    backend: tokenizers.Tokenizer, settings: Settings, rules: str | None, source: str
) -> None:
    """Makes the backend use the tokens that stand for unknown text, and go around a text."""
    special = find_special_tokens(backend, _named_tokens(settings))
    subwords: Any = backend.model
    if isinstance(subwords, models.WordPiece) and subwords.token_to_id(special.get("unk", "")):
        subwords.unk_token = special["unk"]
    if rules == "gpt2":
        return
    if {"cls", "sep"} <= special.keys():
        ends = {backend.token_to_id(special[role]) for role in ("cls", "sep")}
        if set(backend.encode("").ids) != ends:
            backend.post_processor = _post_processor(backend, special["cls"], special["sep"], rules)
    elif "eos" not in special and backend.post_processor is None:
        raise ValueError(
            f"The vocabulary of {source} lacks [CLS] and [SEP], or <s> and </s>. Is it cut short?"
        )


def _post_processor(backend: tokenizers.Tokenizer, cls: str, sep: str, rules: str | None) -> Any:
    start, end = ((token, backend.token_to_id(token) or 0) for token in (cls, sep))
    rules = rules or {"<cls>": "xlnet", "<s>": "roberta"}.get(cls, "bert")
    if rules == "xlnet":
        return processors.TemplateProcessing(
            single=f"$A {sep} {cls}:2",
            pair=f"$A {sep} $B:1 {sep}:1 {cls}:2",
            special_tokens=[start, end],
        )
    if rules in ("bert", "albert"):
        return processors.BertProcessing(end, start)
    is_byte_level = isinstance(backend.model, models.BPE)
    return processors.RobertaProcessing(
        end, start, trim_offsets=is_byte_level, add_prefix_space=False
    )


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
    """Guesses it for checkpoints that do not say. Even uncased vocabularies have a few capitals."""
    capitalized = sum(token.lstrip("▁")[:1].isupper() for token in tokens)
    return capitalized > len(tokens) / 100


def _byte_level_bpe(vocabulary: Path, merges: Path) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _unigram_proto(path: Path) -> Any:
    from sentencepiece import sentencepiece_model_pb2  # Slow to import, and seldom needed.

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise ValueError("only unigram SentencePiece models can be read without tokenizer.json")
    return proto


def _deberta_pieces(path: Path, settings: Settings) -> tokenizers.Tokenizer:
    """Reads DeBERTa's spm.model, without ALBERT's cleaning of text. The caller sets the case."""
    proto = _unigram_proto(path)
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id))
    strip = normalizers.Strip(left=False)
    steps: list[Any]
    if character_map := proto.normalizer_spec.precompiled_charsmap:
        steps = [
            normalizers.Precompiled(character_map),
            strip,
            normalizers.Replace(Regex(" {2,}"), " "),
        ]
    else:
        steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    backend.normalizer = normalizers.Sequence(steps)
    splits: list[Any] = [pre_tokenizers.Punctuation()] * bool(settings.get("split_by_punct"))
    scheme = "always" if settings.get("add_prefix_space", True) else "first"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _sentencepiece(path: Path, layout: str | None) -> tokenizers.Tokenizer:
    proto = _unigram_proto(path)
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    tokens = [token for token, _ in pieces]
    unknown_id = proto.trainer_spec.unk_id
    steps: list[Any] = []
    if layout == "camembert":  # Its own special tokens come first, some of them never used.
        special = [(token, 0.0) for token in ("<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>")]
        pieces, unknown_id = [*special, ("<unk>NOTUSED", -100.0), *pieces[1:], ("<mask>", 0.0)], 3
    elif "[CLS]" in tokens or "<cls>" in tokens:
        # ALBERT's and XLNet's own code cleans the text, and splits a comma from a digit.
        pieces = [(t, score - 100 if re.search(r"\d,$", t) else score) for t, score in pieces]
        steps += [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
        if not _is_cased(tokens):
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
