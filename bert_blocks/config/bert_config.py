"""The architecture as data."""

import dataclasses
from typing import Any

from bert_blocks import checks
from bert_blocks.config import layer_rules
from bert_blocks.config.parameters import count_parameters
from bert_blocks.config.presets import PRESETS

#: The choices for the fields that no layer takes, or takes more freely than a config can record.
_CHOICES = {
    "block": "transformer mobilebert xlnet",
    "summary_token": "first last",
    "head_activation": "gelu gelu_approximate relu silu tanh",
    "activation": "gelu gelu_approximate relu silu tanh",
    "pretraining": "bert albert roberta xlnet electra",
    "family": "bert albert roberta xlm-roberta distilbert mobilebert gpt2 bart xlnet modernbert"
    " mpnet electra camembert deberta-v2",
}
#: Options of the plain encoder's layers. MobileBERT's, XLNet's and decoders have none of them.
LAYER_OPTIONS = """rotary_base local_rotary_base attention_window gated_feed_forward use_bias
    embedding_norm relative_attention conv_kernel_size"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """Everything that decides what an encoder computes. The defaults are BERT-base.

    `block`, `summary_token`, `head_activation` and `pretraining` are filled in to suit the other
    fields if left out. While they have those values, they follow the others through `replace`.

    Args:
        block: The kind of layer: `"transformer"`; `"mobilebert"`, which needs a `bottleneck_dim`;
            or `"xlnet"`, which needs `position_type="relative"`. The last two bring their own
            embeddings and language-model head.
        vocabulary_size: Rows in the token table.
        num_layers: Transformer layers applied, whether or not they share weights.
        num_heads: Attention heads. Must divide `hidden_dim`, unless there is a `head_dim`.
        head_dim: Width of each head, as when some have been pruned. `None` means that the heads
            divide `hidden_dim` among them.
        hidden_dim: Width of the layers.
        intermediate_dim: Width inside each feed-forward network.
        embedding_dim: Width of the embeddings, which are then projected to `hidden_dim`
            (ALBERT). `None` means `hidden_dim` and no projection.
        token_codes: If given, the token table is a `QuantizedEmbedding`, which stores a token as
            this many one-byte codes. `shrink` chooses it for small files.
        refined_tokens: With `token_codes`, how many tokens are stored more exactly.
        max_sequence_length: The most tokens in one sequence.
        position_type: `"learned"`, `"sinusoidal"`, `"relative"` for XLNet's attention, or `"none"`
            for layers that have their own sense of position, as with a `rotary_base`.
        position_offset: Unused rows at the start of the position table (RoBERTa has 2).
        skips_padding_id: Whether the id `position_offset - 1` always takes that row, and is not
            counted (MPNet). It matters for texts that spell out the padding token.
        num_segments: Rows in the segment table. With 0 or 1, segment ids are ignored.
        sharing: What layers share: `"none"`, `"all"`, `"attention"` or `"feed_forward"`.
        num_groups: Runs of consecutive layers that each share one set of weights.
        bottleneck_dim: Width inside each of MobileBERT's layers.
        num_feed_forwards: Feed-forward networks in each of MobileBERT's layers.
        causal: Whether a token reads only itself and those before it (GPT-2).
        pre_norm: Whether each norm comes before its sublayer rather than after it (GPT-2).
        embedding_norm: With `pre_norm`, whether the embeddings are normalized, in place of the
            first layer's inputs (ModernBERT).
        rotary_base: If given, queries and keys are turned by a `RotaryEmbedding` with this base.
        attention_window: If given, a local layer reads only this many tokens to each side.
        attention_pattern: Which layers are local (`L`) and which global (`G`). It is repeated up
            the stack, so ModernBERT's `"GLL"` makes every third layer global.
        local_rotary_base: The base in local layers. `None` means `rotary_base`.
        relative_attention: How attention learns of distances: `None`, `"bias"` for a score for
            each head and distance (MPNet), or `"disentangled"` for a vector for each (DeBERTa).
        relative_buckets: How many groups the distances fall into. Far ones share a group.
        max_relative_distance: The distance beyond which all are alike.
        conv_kernel_size: If given, a convolution this wide over the embeddings is added to the
            first layer's output (DeBERTa-v2).
        gated_feed_forward: Whether the feed-forward networks are `GatedFeedForward`.
        use_bias: Whether dense layers and norms have biases. Output layers always do.
        num_decoder_layers: Layers of a decoder that reads the encoder's output (BART).
        decoder_start_token_id: The token that the decoder's inputs start with.
        summary_token: Which token stands for the whole sequence: `"first"` or `"last"`.
        pooler: Whether the summary token passes through a dense layer to give `pooled_output`.
        hidden_head: Whether a classifier has a layer before its output.
        head_activation: That layer's, such as `"relu"` (DistilBERT) or `"tanh"` (BART and XLNet).
        head_norm: Whether a norm follows that layer, and every task's head has both (ModernBERT).
        tie_embeddings: Whether a language model's head scores with the token table.
        activation: `"gelu"` (exact), `"gelu_approximate"` (the tanh form), `"relu"`,
            `"silu"` or `"tanh"`.
        layer_norm_epsilon: Added to the variance in every layer norm.
        dropout: Rate on the embeddings and on the output of each sublayer.
        attention_dropout: Rate on the attention weights. `None` means `dropout`.
        head_dropout: Rate in front of a task's output layer. `None` means `dropout`.
        initializer_range: Standard deviation of new weights.
        recompute: Whether training saves memory by computing each layer again in the backward
            pass. It does not change the results.
        pretraining: Whose recipe gives `task="pretraining"` its default masking and sentence task:
            `"bert"`, `"albert"`, `"roberta"`, `"xlnet"` or `"electra"`. Only ALBERT's sentence
            head has dropout.
        family: Which checkpoint weight names apply, and so whose `pretraining` is filled in.

    Example:

    ```python
    config = BertConfig(num_layers=4, hidden_dim=256, num_heads=4, embedding_dim=64, sharing="all")
    deeper = config.replace(num_layers=8)
    ```
    """

    block: str | None = None
    vocabulary_size: int = 30522
    num_layers: int = 12
    num_heads: int = 12
    head_dim: int | None = None
    hidden_dim: int = 768
    intermediate_dim: int = 3072
    embedding_dim: int | None = None
    token_codes: int | None = None
    refined_tokens: int = 0
    max_sequence_length: int = 512
    position_type: str = "learned"
    position_offset: int = 0
    skips_padding_id: bool = False
    num_segments: int = 2
    sharing: str = "none"
    num_groups: int = 1
    bottleneck_dim: int | None = None
    num_feed_forwards: int = 1
    causal: bool = False
    pre_norm: bool = False
    embedding_norm: bool = False
    rotary_base: float | None = None
    attention_window: int | None = None
    attention_pattern: str = "L"
    local_rotary_base: float | None = None
    relative_attention: str | None = None
    relative_buckets: int = 32
    max_relative_distance: int = 128
    conv_kernel_size: int | None = None
    gated_feed_forward: bool = False
    use_bias: bool = True
    num_decoder_layers: int = 0
    decoder_start_token_id: int = 2
    summary_token: str | None = None
    pooler: bool = True
    hidden_head: bool = False
    head_activation: str | None = None
    head_norm: bool = False
    tie_embeddings: bool = True
    activation: str = "gelu"
    layer_norm_epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float | None = None
    head_dropout: float | None = None
    initializer_range: float = 0.02
    recompute: bool = False
    pretraining: str | None = None
    family: str = "bert"

    def __post_init__(self) -> None:
        _fill_in(self)
        fields = vars(self)
        layer_rules.check_each(fields)
        checks.check_fraction("initializer_range", self.initializer_range)
        for name, choices in _CHOICES.items():
            checks.check_choice(name, fields[name], choices.split())
        layer_rules.check_stack_options(fields)
        layer_rules.check_sharing(self.sharing, self.num_groups, self.num_layers)
        layer_rules.check_padding_row(self.skips_padding_id, self.position_offset)
        if self.head_norm and not self.hidden_head:
            raise ValueError("`head_norm` follows the layer of `hidden_head=True`. Give that too.")
        self._check_combination()

    def _check_combination(self) -> None:
        for block, setting, is_set in (
            ("mobilebert", "bottleneck_dim", self.bottleneck_dim is not None),
            ("xlnet", 'position_type="relative"', self.position_type == "relative"),
        ):
            if is_set != (self.block == block):
                raise ValueError(
                    f'`block="{block}"` and `{setting}` go together: give both or neither. '
                    f"Received: block={self.block!r}"
                )
        is_special, has_decoder = self.block != "transformer", self.num_decoder_layers > 0
        # A model departs from a plain encoder in at most one of three ways. The first that it takes
        # is listed with each setting that it rules out, so two entries are a conflict.
        departures = {
            "causal": self.causal,
            "num_decoder_layers": has_decoder,
            f'block="{self.block}"': is_special,
        }
        ruled_out = {
            "pre_norm": self.pre_norm and is_special,
            "head_dim": self.head_dim and (is_special or has_decoder),
            "embedding_dim": self.embedding_dim and self.block != "mobilebert",
            # A causal model's first token has read no other, so it cannot sum them up.
            'summary_token="first"': self.summary_token == "first" and not is_special,
            "sharing": self.sharing != "none" and has_decoder,
            **dict.fromkeys(self.changed(LAYER_OPTIONS), is_special or has_decoder),
        }
        chosen = [name for name, is_set in (departures | ruled_out).items() if is_set]
        if any(departures.values()) and len(chosen) > 1:
            raise ValueError(f"`{chosen[0]}` and `{chosen[1]}` do not go together. Drop one.")

    @classmethod
    def from_preset(cls, name: str) -> "BertConfig":
        """Returns a preset's architecture, without the network and without building it."""
        checks.check_choice("name", name, PRESETS)
        return cls(**PRESETS[name].fields)

    @property
    def is_relative(self) -> bool:
        return self.position_type == "relative"

    @property
    def summary_is_last(self) -> bool:
        return self.summary_token == "last"

    @property
    def has_bert_layers(self) -> bool:
        """Whether the layers compute as BERT's do, but for masks and the places of the norms."""
        return self.block == "transformer" and not self.changed(LAYER_OPTIONS)

    def changed(self, names: str) -> list[str]:
        """Which of the fields in `names`, separated by spaces, differ from their defaults."""
        return [name for name in names.split() if getattr(self, name) != getattr(BertConfig, name)]

    def count_params(self) -> int:
        """The parameters of the encoder, with any pooler or decoder, without making them."""
        return count_parameters(self)

    def to_dict(self) -> dict[str, Any]:
        """The fields as files record them, without the values that follow from other fields."""
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if not isinstance(value, _FilledIn)}

    def replace(self, **overrides: Any) -> "BertConfig":
        """Returns a copy with some fields changed.

        `dropout=0` also turns off the more specific rates, unless they are given too.
        """
        checks.check_keywords(overrides, FIELDS)
        if overrides.get("dropout") == 0:
            overrides = {"attention_dropout": None, "head_dropout": None, **overrides}
        return dataclasses.replace(self, **overrides)


FIELDS = tuple(field.name for field in dataclasses.fields(BertConfig))


class _FilledIn(str):
    """Marks a value as following from other fields, so that a changed copy works it out again."""


def _fill_in(config: BertConfig) -> None:
    """Works out `block`, `summary_token`, `head_activation` and `pretraining` where left out.

    Only this function infers the architecture from other fields. All other code reads these four.
    """
    is_xlnet = config.position_type == "relative"
    reads_last = is_xlnet or config.causal or config.num_decoder_layers
    recipes = {"mobilebert": "bert"} | {name: name for name in _CHOICES["pretraining"].split()}
    implied = {
        "block": "xlnet" if is_xlnet else "mobilebert" if config.bottleneck_dim else "transformer",
        "summary_token": "last" if reads_last else "first",
        "head_activation": "tanh" if reads_last else "relu",
        "pretraining": recipes.get(config.family, "roberta"),
    }
    for name, value in implied.items():
        if (given := getattr(config, name)) in (None, value) or isinstance(given, _FilledIn):
            object.__setattr__(config, name, _FilledIn(value))
