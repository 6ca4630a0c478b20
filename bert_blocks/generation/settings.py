"""How to generate: a checkpoint's generation config, and the arguments that override it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bert_blocks import checks

_SAMPLING = ("temperature", "top_k", "top_p")
#: What `generate` takes, under transformers' names.
ARGUMENTS = (
    *_SAMPLING,
    "max_new_tokens",
    "min_new_tokens",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "no_repeat_ngram_size",
    "repetition_penalty",
)
#: What a checkpoint's generation config may set.
HONOURED = (
    *ARGUMENTS,
    "do_sample",
    "max_length",
    "min_length",
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
)
#: Settings that are not implemented, and the values at which they do nothing.
NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "num_beam_groups"], 1),
    **dict.fromkeys(["num_return_sequences", "guidance_scale"], 1),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_p"], 0),
    **dict.fromkeys(["penalty_alpha", "top_h", "renormalize_logits"], 0),
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "watermarking_config"]),
    "exponential_decay_length_penalty": None,
}
_DEFAULT_NEW_TOKENS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """The checked settings of one call of `generate`. A temperature of 0 means no sampling."""

    end_ids: tuple[int, ...] = ()
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None
    min_length: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None

    def __post_init__(self) -> None:
        values = dataclasses.asdict(self)
        for name in ("max_new_tokens", "max_length", "num_beams"):
            if values[name] is not None:
                checks.check_integer(name, values[name])
        for name in ("min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"):
            checks.check_integer(name, values[name] or 0, minimum=0)
        for name in ("temperature", "top_p", "repetition_penalty"):
            checks.check_weight(name, values[name])
        checks.check_choice("early_stopping", self.early_stopping, [False, True, "never"])
        if not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1. Received: {self.top_p}")
        if not self.repetition_penalty:
            raise ValueError("`repetition_penalty` must be above 0. At 1 it does nothing.")
        if self.temperature and self.num_beams > 1:
            raise ValueError(
                "Beam search does not sample. Drop `temperature`, `top_k` and `top_p`, or pass "
                "`num_beams=1`."
            )

    def most_tokens(self, prompt_length: int, context: int) -> int:
        """How many tokens may follow a prompt in a model of `context` positions."""
        room = context - prompt_length
        if room < (self.max_new_tokens or 1):
            raise ValueError(
                f"A prompt of {prompt_length} tokens and {self.max_new_tokens or 1} new ones do "
                f"not fit the model's context length of {context}. Shorten the prompt, lower "
                "`max_new_tokens`, or pass `truncate=True`."
            )
        if self.max_new_tokens:
            return self.max_new_tokens
        usual = self.max_length - prompt_length if self.max_length else _DEFAULT_NEW_TOKENS
        if usual < 1:
            raise ValueError(
                f"The generation config's max_length={self.max_length} leaves no room after a "
                f"prompt of {prompt_length} tokens. Pass `max_new_tokens`."
            )
        return min(max(usual, self.min_new_tokens or 0), room)


def resolve(stored: Mapping[str, Any], given: Mapping[str, Any], end_id: int | None) -> Search:
    """Lays the `given` arguments over a checkpoint's `stored` generation config.

    Any sampling argument turns sampling on, and the checkpoint's beams off.
    """
    checks.check_keywords(given, ARGUMENTS)
    given = {name: value for name, value in given.items() if value is not None}
    settings = {name: value for name, value in stored.items() if value is not None}
    for name in settings.keys() - HONOURED:
        if name not in NOT_IMPLEMENTED or settings[name] not in (NOT_IMPLEMENTED[name], []):
            raise ValueError(
                f"The generation config sets {name}={settings[name]!r}, which is not supported. "
                "To do without it, delete it from `model.options['generation']`."
            )
    settings = {name: value for name, value in settings.items() if name in HONOURED}
    if settings.pop("do_sample", False) and given.get("num_beams", 1) == 1:
        settings = {"temperature": 1.0, "top_k": 50, **settings}  # transformers' defaults.
    elif not given.keys() & _SAMPLING:
        settings = {name: value for name, value in settings.items() if name not in _SAMPLING}
    if given.keys() & _SAMPLING:
        settings = {"temperature": 1.0, **settings, "num_beams": 1}
    ends = settings.pop("eos_token_id", [] if end_id is None else end_id)
    return Search(end_ids=tuple(ends) if isinstance(ends, list) else (ends,), **settings | given)
