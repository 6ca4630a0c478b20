"""Named architectures, and where their publishers keep the weights."""

from typing import Any, NamedTuple

#: Arguments of `BertConfig`. Those left out are as in BERT-base.
Fields = dict[str, Any]


class Preset(NamedTuple):
    #: `None` if no weights have been published.
    repository: str | None
    fields: Fields
    #: How a new head sums up a text, if not by its first or last token.
    pooling: str | None = None


def _sized(base: Fields, num_layers: int, hidden_dim: int, **overrides: Any) -> Fields:
    shape = {"num_heads": hidden_dim // 64, "intermediate_dim": 4 * hidden_dim}
    return base | {"num_layers": num_layers, "hidden_dim": hidden_dim} | shape | overrides


BERT: Fields = {}
ALBERT: Fields = {
    "family": "albert",
    "pretraining": "albert",
    "vocabulary_size": 30000,
    "embedding_dim": 128,
    "sharing": "all",
    "activation": "gelu_approximate",
    "dropout": 0.0,
    "head_dropout": 0.1,
}
ROBERTA: Fields = {
    "family": "roberta",
    "pretraining": "roberta",
    "vocabulary_size": 50265,
    "num_segments": 1,
    "position_offset": 2,
    "layer_norm_epsilon": 1e-5,
}
DISTILBERT: Fields = {
    "family": "distilbert",
    "pretraining": "roberta",
    "num_layers": 6,
    "num_segments": 0,
    "pooler": False,
    "hidden_head": True,
    "head_dropout": 0.2,
}
MOBILEBERT: Fields = {
    "family": "mobilebert",
    "block": "mobilebert",
    "num_layers": 24,
    "num_heads": 4,
    "hidden_dim": 512,
    "intermediate_dim": 512,
    "embedding_dim": 128,
    "bottleneck_dim": 128,
    "num_feed_forwards": 4,
    "pooler": False,
    "activation": "relu",
    "dropout": 0.0,
    "attention_dropout": 0.1,
}
MODERNBERT: Fields = {
    "family": "modernbert",
    "vocabulary_size": 50368,
    "num_layers": 22,
    "intermediate_dim": 1152,
    "max_sequence_length": 8192,
    "position_type": "none",
    "num_segments": 0,
    "pre_norm": True,
    "embedding_norm": True,
    "rotary_base": 160000.0,
    "local_rotary_base": 10000.0,
    "attention_window": 64,
    "attention_pattern": "GLL",
    "gated_feed_forward": True,
    "use_bias": False,
    "pooler": False,
    "hidden_head": True,
    "head_activation": "gelu",
    "head_norm": True,
    "layer_norm_epsilon": 1e-5,
    "dropout": 0.0,
    "head_dropout": 0.0,
}
MPNET: Fields = ROBERTA | {
    "family": "mpnet",
    "vocabulary_size": 30527,
    "num_segments": 0,
    "skips_padding_id": True,
    "relative_attention": "bias",
}
ELECTRA: Fields = {
    "family": "electra",
    "pooler": False,
    "hidden_head": True,
    "head_activation": "gelu",
}
DEBERTA: Fields = {
    "family": "deberta-v2",
    "vocabulary_size": 128100,
    "position_type": "none",
    "num_segments": 0,
    "relative_attention": "disentangled",
    "relative_buckets": 512,
    "max_relative_distance": 512,
    "pooler": False,
    "hidden_head": True,
    "head_activation": "gelu",
    "layer_norm_epsilon": 1e-7,
}
GPT2: Fields = {
    "family": "gpt2",
    "summary_token": "last",
    "vocabulary_size": 50257,
    "max_sequence_length": 1024,
    "num_segments": 0,
    "causal": True,
    "pre_norm": True,
    "pooler": False,
    "activation": "gelu_approximate",
    "layer_norm_epsilon": 1e-5,
}
BART: Fields = {
    "family": "bart",
    "summary_token": "last",
    "head_activation": "tanh",
    "vocabulary_size": 50265,
    "num_layers": 6,
    "num_decoder_layers": 6,
    "max_sequence_length": 1024,
    "position_offset": 2,
    "num_segments": 0,
    "pooler": False,
    "hidden_head": True,
    "layer_norm_epsilon": 1e-5,
    "head_dropout": 0.0,
}
XLNET: Fields = {
    "family": "xlnet",
    "block": "xlnet",
    "summary_token": "last",
    "head_activation": "tanh",
    "pretraining": "xlnet",
    "vocabulary_size": 32000,
    "position_type": "relative",
    "num_segments": 5,
    "pooler": False,
    "hidden_head": True,
    "head_dropout": 0.1,
}
# Layers, width and heads from Brown et al. (2020), table 2.1. Two of its rows do not divide: with
# its heads of 128, XL has 16 heads rather than 24, and 13B is 5120 wide rather than 5140.
_GPT3_SIZES = {
    "small": (12, 768, 12),
    "medium": (24, 1024, 16),
    "large": (24, 1536, 16),
    "xl": (24, 2048, 16),
    "2.7b": (32, 2560, 32),
    "6.7b": (32, 4096, 32),
    "13b": (40, 5120, 40),
    "175b": (96, 12288, 96),
}

PRESETS = {
    "bert-tiny": Preset("google/bert_uncased_L-2_H-128_A-2", _sized(BERT, 2, 128)),
    "bert-mini": Preset("google/bert_uncased_L-4_H-256_A-4", _sized(BERT, 4, 256)),
    "bert-small": Preset("google/bert_uncased_L-4_H-512_A-8", _sized(BERT, 4, 512)),
    "bert-medium": Preset("google/bert_uncased_L-8_H-512_A-8", _sized(BERT, 8, 512)),
    "bert-base": Preset("google-bert/bert-base-uncased", BERT),
    "bert-base-cased": Preset("google-bert/bert-base-cased", BERT | {"vocabulary_size": 28996}),
    "bert-base-chinese": Preset("google-bert/bert-base-chinese", BERT | {"vocabulary_size": 21128}),
    "bert-base-multilingual": Preset(
        "google-bert/bert-base-multilingual-cased", BERT | {"vocabulary_size": 119547}
    ),
    "bert-large": Preset("google-bert/bert-large-uncased", _sized(BERT, 24, 1024)),
    "albert-base": Preset("albert/albert-base-v2", ALBERT),
    "albert-large": Preset("albert/albert-large-v2", _sized(ALBERT, 24, 1024)),
    "albert-xlarge": Preset("albert/albert-xlarge-v2", _sized(ALBERT, 24, 2048, num_heads=16)),
    "albert-xxlarge": Preset("albert/albert-xxlarge-v2", _sized(ALBERT, 12, 4096)),
    "roberta-base": Preset("FacebookAI/roberta-base", ROBERTA),
    "roberta-large": Preset("FacebookAI/roberta-large", _sized(ROBERTA, 24, 1024)),
    "xlm-roberta-base": Preset(
        "FacebookAI/xlm-roberta-base",
        ROBERTA | {"family": "xlm-roberta", "vocabulary_size": 250002},
    ),
    "distilbert-base": Preset("distilbert/distilbert-base-uncased", DISTILBERT),
    "distilbert-base-cased": Preset(
        "distilbert/distilbert-base-cased", DISTILBERT | {"vocabulary_size": 28996}
    ),
    "mobilebert": Preset("google/mobilebert-uncased", MOBILEBERT),
    "minilm": Preset(
        "sentence-transformers/all-MiniLM-L6-v2", _sized(BERT, 6, 384, num_heads=12), "mean"
    ),
    "minilm-multilingual": Preset(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        _sized(BERT, 12, 384, num_heads=12, vocabulary_size=250037),
        "mean",
    ),
    "modernbert-base": Preset("answerdotai/ModernBERT-base", MODERNBERT, "mean"),
    "modernbert-large": Preset(
        "answerdotai/ModernBERT-large", _sized(MODERNBERT, 28, 1024, intermediate_dim=2624), "mean"
    ),
    "mpnet-base": Preset("microsoft/mpnet-base", MPNET),
    "all-mpnet-base": Preset("sentence-transformers/all-mpnet-base-v2", MPNET, "mean"),
    "electra-small": Preset(
        "google/electra-small-discriminator", _sized(ELECTRA, 12, 256, embedding_dim=128)
    ),
    "electra-base": Preset("google/electra-base-discriminator", ELECTRA),
    "camembert-base": Preset(
        "almanach/camembert-base", ROBERTA | {"family": "camembert", "vocabulary_size": 32005}
    ),
    "deberta-v2-xlarge": Preset(
        "microsoft/deberta-v2-xlarge", _sized(DEBERTA, 24, 1536, conv_kernel_size=3)
    ),
    "deberta-v3-xsmall": Preset("microsoft/deberta-v3-xsmall", _sized(DEBERTA, 12, 384)),
    "deberta-v3-small": Preset("microsoft/deberta-v3-small", _sized(DEBERTA, 6, 768)),
    "deberta-v3-base": Preset("microsoft/deberta-v3-base", DEBERTA),
    "deberta-v3-large": Preset("microsoft/deberta-v3-large", _sized(DEBERTA, 24, 1024)),
    "gpt2": Preset("openai-community/gpt2", GPT2),
    "distilgpt2": Preset("distilbert/distilgpt2", GPT2 | {"num_layers": 6}),
    "bart-base": Preset("facebook/bart-base", BART),
    "bart-large": Preset("facebook/bart-large", _sized(BART, 12, 1024, num_decoder_layers=12)),
    "xlnet-base": Preset("xlnet/xlnet-base-cased", XLNET),
    **{
        f"gpt3-{name}": Preset(None, _sized(GPT2, *size, num_heads=heads, max_sequence_length=2048))
        for name, (*size, heads) in _GPT3_SIZES.items()
    },
}

_OLD_NAMES_BY_OWNER = {
    "google-bert": """bert-base-uncased bert-base-cased bert-large-uncased bert-large-cased
        bert-base-chinese bert-base-multilingual-cased bert-base-multilingual-uncased
        bert-base-german-cased bert-base-german-dbmdz-cased bert-base-german-dbmdz-uncased
        bert-base-cased-finetuned-mrpc bert-large-cased-whole-word-masking
        bert-large-uncased-whole-word-masking bert-large-cased-whole-word-masking-finetuned-squad
        bert-large-uncased-whole-word-masking-finetuned-squad""",
    "albert": """albert-base-v1 albert-large-v1 albert-xlarge-v1 albert-xxlarge-v1
        albert-base-v2 albert-large-v2 albert-xlarge-v2 albert-xxlarge-v2""",
    "distilbert": """distilbert-base-uncased distilbert-base-cased distilbert-base-german-cased
        distilbert-base-multilingual-cased distilbert-base-uncased-distilled-squad
        distilbert-base-cased-distilled-squad distilbert-base-uncased-finetuned-sst-2-english
        distilroberta-base distilgpt2""",
    "FacebookAI": """roberta-base roberta-large roberta-large-mnli xlm-roberta-base
        xlm-roberta-large xlm-roberta-large-finetuned-conll02-dutch
        xlm-roberta-large-finetuned-conll02-spanish xlm-roberta-large-finetuned-conll03-english
        xlm-roberta-large-finetuned-conll03-german""",
    "openai-community": """gpt2 gpt2-medium gpt2-large gpt2-xl roberta-base-openai-detector
        roberta-large-openai-detector""",
    "xlnet": "xlnet-base-cased xlnet-large-cased",
}
#: The names that the Hub had before every model had an owner, and their ids today.
OLD_NAMES = {
    name: f"{owner}/{name}"
    for owner, names in _OLD_NAMES_BY_OWNER.items()
    for name in names.split()
}


def list_presets() -> list[str]:
    """Returns the names that `build_bert` knows, such as `"albert-base"`."""
    return list(PRESETS)
