"""What each key of a tokenizer_config.json means here: it is honoured, harmless or refused."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from bert_blocks import checks
from bert_blocks.storage.hub import Repository

Settings = dict[str, Any]

# transformers' classes, without "Tokenizer", by the rules that they follow.
_CLASSES = {
    "bert": "Bert DistilBert MobileBert Electra ConvBert SqueezeBert LayoutLM Lxmert RetriBert "
    "DPRContextEncoder DPRQuestionEncoder DPRReader",
    "mpnet": "MPNet",
    "albert": "Albert",
    "xlnet": "XLNet",
    "xlm-roberta": "XLMRoberta",
    "roberta": "Roberta Bart Longformer LED Mvp",
    "gpt2": "GPT2",
}
# Classes whose rules are not built here, but which a tokenizer.json of this model holds whole.
_DESCRIBED = {
    "BPE": "Herbert Deberta GPTNeoX Bloom CodeGen Qwen2 Llama Gemma",
    "Unigram": "Camembert DebertaV2 BigBird RemBert T5",
    "WordPiece": "Funnel",
}
# The described classes that can also be built from a SentencePiece model, by their model types.
_FROM_PIECES = {"camembert": "Camembert", "deberta-v2": "DebertaV2"}
_GENERIC = ("PreTrained", "TokenizersBackend")
_MODELS = {"bert": "WordPiece", "mpnet": "WordPiece", "roberta": "BPE", "gpt2": "BPE"}
_FLAGS = (
    "do_lower_case strip_accents tokenize_chinese_chars keep_accents add_prefix_space trim_offsets"
)
_HONOURED = f"""{_FLAGS} tokenizer_class model_max_length max_len truncation_side
    added_tokens_decoder additional_special_tokens extra_special_tokens
    model_specific_special_tokens"""
_HARMLESS = {
    "where the files came from": """name_or_path special_tokens_map_file tokenizer_file vocab_file
        merges_file full_tokenizer_file is_local local_files_only cache_dir revision subfolder
        force_download backend files_loaded from_slow use_fast is_fast trust_remote_code verbose
        processor_class transformers_version model_type vocab_size config device""",
    "the arguments of one call": """max_length max_seq_length max_len_single_sentence stride
        max_len_sentences_pair truncation truncation_strategy padding padding_side
        pad_to_multiple_of pad_to_max_length pad_token_type_id return_tensors model_input_names
        add_special_tokens return_token_type_ids return_attention_mask return_offsets_mapping
        return_special_tokens_mask is_split_into_words""",
    "decoding and chat": """clean_up_tokenization_spaces errors spaces_between_special_tokens
        chat_template response_template use_default_system_prompt""",
    "ignored by transformers too": """do_basic_tokenize never_split remove_space sp_model_kwargs
        lowercase do_lower lower_case clean_text handle_chinese_chars wordpieces_prefix""",
    "recorded in the vocabulary's own file": "unk_id legacy extra_ids vocab_type split_by_punct",
}
_KNOWN = {key for keys in (_HONOURED, *_HARMLESS.values()) for key in keys.split()}
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # The order in which they get ids.
_MATCHING_RULES = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(repository: Repository, model: Settings) -> Settings:
    """Merges the files of settings as transformers does. `model` is the content of config.json."""
    repository.announce_if_unknown("tokenizer_config.json", "the casing and special tokens")
    settings = repository.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in settings:  # That key replaces the two older files.
        settings |= repository.read_json("special_tokens_map.json") or {}
    settings["tokenizer_class"] = settings.get("tokenizer_class") or model.get("tokenizer_class")
    name, is_whole = _class_name(settings), repository.has("tokenizer.json")
    known = [*_GENERIC, *_FROM_PIECES.values(), *" ".join(_CLASSES.values()).split()]
    if name and name not in known and not (is_whole and _group(_DESCRIBED, name)):
        raise _refusal(repository.name, "tokenizer_class", settings)
    is_gpt2 = (name or model.get("model_type") or "gpt2").lower() == "gpt2"
    for key, value in settings.items():
        if key in _FLAGS.split():
            is_usable = value in (True, False, None)
        elif key in ("add_bos_token", "add_eos_token"):  # Other classes have a fixed layout.
            is_usable = not value or is_whole or not is_gpt2
        elif key == "truncation_side":
            is_usable = value in ("left", "right")
        else:
            is_usable = not value or key in _KNOWN or key.endswith("_token") or key[0] == "_"
        if not is_usable:
            raise _refusal(repository.name, key, settings)
    return {key: v for key, v in settings.items() if v is not None or key == "strip_accents"}


def _refusal(source: str, key: str, settings: Settings) -> ValueError:
    return ValueError(
        f"The tokenizer of {source} sets {key}={settings[key]!r:.200}, which is not supported "
        "and may change its tokens. If you know that it does not, remove it from a copy of the "
        "folder. Otherwise pass `build_bert` a `tokenizer=Tokenizer(backend)` of your own."
    )


def _class_name(settings: Settings) -> str:
    name = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    return name.removesuffix("Tokenizer").removesuffix("Auto")


def _group(table: dict[str, str], name: str) -> str | None:
    """The key under which the table lists a class or a model type, in any case."""
    names = {each.lower(): group for group, members in table.items() for each in members.split()}
    return names.get(name.lower().replace("-", ""))


def pieces_layout(settings: Settings, model: Settings) -> str | None:
    """The key of `_FROM_PIECES` that applies. A SentencePiece model alone does not show it."""
    if name := _class_name(settings):
        return _group(_FROM_PIECES, name)
    return model.get("model_type") if model.get("model_type") in _FROM_PIECES else None


def find_rules(
    backend: tokenizers.Tokenizer, settings: Settings, model: Settings, source: str
) -> str | None:
    """Says whose rules the tokenizer follows.

    Returns:
        A key of `_CLASSES`; `"as it is"` if tokenizer.json is to be taken unchanged; or `None` if
        the settings do not say, so that the vocabulary must show it.
    """
    name, found = _class_name(settings), type(backend.model).__name__
    if (described := _group(_DESCRIBED, name)) not in (None, found):
        raise _refusal(source, "tokenizer_class", settings)
    if described or name in _GENERIC:
        return "as it is"
    rules = _group(_CLASSES, name or model.get("model_type") or "")
    return rules if rules and _MODELS.get(rules, "Unigram") == found else None


def apply_text_settings(
    backend: tokenizers.Tokenizer, settings: Settings, rules: str | None
) -> None:
    """Sets case, accents and spaces from tokenizer_config.json, which overrules tokenizer.json."""

    def follow(part: Any, kind: type, **keys: str) -> None:
        for attribute, key in keys.items():
            if isinstance(part, kind) and key in settings:
                setattr(part, attribute, None if settings[key] is None else bool(settings[key]))

    follow(
        backend.normalizer,
        normalizers.BertNormalizer,
        lowercase="do_lower_case",
        strip_accents="strip_accents",
        handle_chinese_chars="tokenize_chinese_chars",
    )
    prefix = {"add_prefix_space": "add_prefix_space"}
    follow(backend.pre_tokenizer, pre_tokenizers.ByteLevel, **prefix)
    follow(
        backend.post_processor, processors.RobertaProcessing, trim_offsets="trim_offsets", **prefix
    )
    if rules in ("albert", "xlm-roberta") and not settings.get("add_prefix_space", True):
        words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme="never")]
        backend.pre_tokenizer = pre_tokenizers.Sequence(words)
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
    if rules is None and isinstance(backend.model, tokenizers.models.Unigram):
        rules = "albert" if {"[CLS]", "<cls>"} & _added_contents(backend) else None
    if rules in ("albert", "xlnet"):
        if "keep_accents" in settings:
            stripping = [normalizers.NFKD(), normalizers.StripAccents()]
            _switch_steps(backend, stripping, not settings["keep_accents"])
        if "do_lower_case" in settings:
            _switch_steps(backend, [normalizers.Lowercase()], settings["do_lower_case"])


def _switch_steps(backend: tokenizers.Tokenizer, wanted: list[Any], on: bool) -> None:
    """Adds or removes steps of ALBERT's normalizer, which go before the case and character maps."""
    normalizer: Any = backend.normalizer
    if isinstance(normalizer, normalizers.Sequence):
        steps = [normalizer[i] for i in range(len(normalizer))]
    else:
        steps = [] if normalizer is None else [normalizer]
    steps = [step for step in steps if not isinstance(step, tuple(map(type, wanted)))]
    later = (normalizers.Lowercase, normalizers.Precompiled)
    place = next((i for i, step in enumerate(steps) if isinstance(step, later)), len(steps))
    backend.normalizer = normalizers.Sequence(steps[:place] + wanted * on + steps[place:])


def named_tokens(settings: Settings) -> dict[str, AddedToken]:
    """Every special token that the settings name, by its role or else its place in a list."""
    tokens = {role: settings.get(f"{role}_token") for role in _ROLES}
    for key, token in settings.items():
        if key.endswith("_token") and isinstance(token, str | dict) and "auth" not in key:
            tokens[key.removesuffix("_token")] = token
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    for more in (settings.get("model_specific_special_tokens"), extra):
        if isinstance(more, str):
            raise TypeError(f"the extra special tokens must be a list, not {more!r}")
        tokens |= more if isinstance(more, dict) else {str(i): t for i, t in enumerate(more or ())}
    return {role: _added_token(token, special=True) for role, token in tokens.items() if token}


def _added_token(token: str | Settings, **fixed: bool) -> AddedToken:
    token = {"content": token} if isinstance(token, str) else token
    rules = {name: token[name] for name in _MATCHING_RULES if name in token}
    return AddedToken(token["content"], **rules | fixed)


def add_recorded_tokens(
    backend: tokenizers.Tokenizer, repository: Repository, settings: Settings
) -> None:
    """Adds the tokens whose ids the folder records."""
    if "added_tokens_decoder" in settings:
        recorded = {int(i): _added_token(t) for i, t in settings["added_tokens_decoder"].items()}
    else:
        special = {token.content for token in named_tokens(settings).values()}
        present = _added_contents(backend)
        recorded = {
            token_id: AddedToken(token, special=token in special, normalized=token not in special)
            for token, token_id in (repository.read_json("added_tokens.json") or {}).items()
            if token not in present
        }
    # A token that tokenizer.json has keeps its id from there, whatever the other files record.
    is_whole = repository.has("tokenizer.json")
    unchecked = {
        i for i, t in recorded.items() if is_whole and backend.token_to_id(t.content) is not None
    }
    backend.add_tokens([recorded[token_id] for token_id in sorted(recorded)])
    for token_id, token in recorded.items():
        if token_id not in unchecked and backend.token_to_id(token.content) != token_id:
            raise ValueError(
                f"{repository.name} gives the added token {token.content!r} id {token_id}, "
                "which does not fit its vocabulary file."
            )


def add_special_tokens(
    backend: tokenizers.Tokenizer, tokens: list[AddedToken], rows: int | None, source: str
) -> None:
    """Keeps special tokens whole. A new one gets the next id, if the model has a row for it."""
    present = _added_contents(backend)
    for token in tokens:
        if token.content in present:
            continue
        present.add(token.content)
        if rows and backend.token_to_id(token.content) is None and backend.get_vocab_size() >= rows:
            checks.announce(
                f"{source} names the special token {token.content!r}, for which its model has no "
                "row, so that is read as ordinary text."
            )
        else:
            backend.add_special_tokens([token])


def _added_contents(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}
