"""How many parameters a `BertConfig` describes."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bert_blocks.config.bert_config import BertConfig

#: The entries that a one-byte code of a quantized token table picks from.
CODEBOOK_SIZE = 256
# A word's frequency falls with its rank, so each further row of codes pays for a third as many.
_MOST_REFINEMENTS, _THINNING = 4, 3


def code_rows(vocabulary_size: int, refined_tokens: int) -> list[int]:
    """How many tokens of a quantized table have a first row of codes, a second, and so on."""
    further = (refined_tokens // _THINNING**number for number in range(_MOST_REFINEMENTS))
    return [vocabulary_size, *(min(count, vocabulary_size) for count in further if count)]


def count_token_table(config: "BertConfig") -> int:
    tokens, width = config.vocabulary_size, config.embedding_dim or config.hidden_dim
    if not config.token_codes:
        return tokens * width
    rows, run = code_rows(tokens, config.refined_tokens), -(-width // config.token_codes)
    # Beside the codes: a rank and a length for each token, the scales and the centre.
    return sum(rows) * config.token_codes + CODEBOOK_SIZE * run + 2 * tokens + len(rows) + width


def count_parameters(config: "BertConfig") -> int:
    width, inner = config.hidden_dim, config.intermediate_dim
    table_width = config.embedding_dim or width
    total = count_token_table(config) + config.pooler * _dense(width, width)
    groups = config.num_layers if config.sharing == "none" else config.num_groups
    if narrow := config.bottleneck_dim:  # MobileBERT.
        feed_forward = _dense(narrow, inner) + _dense(inner, narrow) + 2 * narrow
        block = 3 * _dense(width, narrow) + 3 * _dense(narrow, narrow) + 6 * narrow
        block += config.num_feed_forwards * feed_forward + _dense(narrow, width) + 2 * width
        return (
            total
            + _dense(3 * table_width, width)
            + _embedding_tables(config, width)
            + groups * block
        )

    heads = config.num_heads * config.head_dim if config.head_dim else width
    bias, widenings = config.use_bias, 1 + config.gated_feed_forward
    attention = 3 * _dense(width, heads, bias) + _dense(heads, width, bias)
    feed_forward = widenings * _dense(width, inner, bias) + _dense(inner, width, bias)
    norm = (1 + bias) * width
    if config.block == "xlnet":
        attention, total = 5 * width * (width + 1), total + width
    else:
        total += _embedding_tables(config, table_width)
    if config.embedding_dim:
        total += _dense(table_width, width)
    parts = {"attention": attention, "feed_forward": feed_forward, "norms": 2 * norm}
    for part, size in parts.items():
        total += size * (groups if config.sharing in ("all", part) else config.num_layers)
    if config.relative_attention == "bias":
        total += config.relative_buckets * config.num_heads
    if config.relative_attention == "disentangled":
        total += config.relative_buckets * width + norm
    if config.conv_kernel_size:
        total += _dense(config.conv_kernel_size * width, width, bias) + norm
    total -= norm * config.embedding_norm  # The first layer then has no norm before its attention.
    final_norm = norm * config.pre_norm
    if depth := config.num_decoder_layers:
        block = 2 * attention + feed_forward + 6 * width
        total += _embedding_tables(config, width) + depth * block + final_norm
    return total + final_norm


def _dense(inputs: int, units: int, bias: bool = True) -> int:
    return (inputs + bias) * units


def _embedding_tables(config: "BertConfig", width: int) -> int:
    """The position and segment tables, and the norm after them."""
    positions = config.max_sequence_length + config.position_offset
    rows = positions * (config.position_type == "learned") + config.num_segments
    has_norm = config.embedding_norm or not config.pre_norm
    return (rows + (1 + config.use_bias) * has_norm) * width
