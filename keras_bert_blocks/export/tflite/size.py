"""The size of a file that takes text, worked out without building or converting a model."""

import tempfile
from pathlib import Path

from bert_blocks import checks
from bert_blocks.config.bert_config import LAYER_OPTIONS, BertConfig
from bert_blocks.config.layer_rules import attention_width
from bert_blocks.config.parameters import code_rows
from bert_blocks.tasks.shared import familiarity
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.tflite import text_file
from keras_bert_blocks.export.tflite.exporting import QUANTIZATIONS, settings_for
from keras_bert_blocks.export.tflite.graph import Graph
from keras_bert_blocks.export.tflite.quantize import SMALLEST_SIDE
from keras_bert_blocks.export.tflite.text_in import TextInput
from keras_bert_blocks.export.tflite.writer import Writer
from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.models import TaskModel

# The bytes that describe each part's operators and tensors, measured and rounded up.
_ENDS = 7000  # The embeddings, the pooling and the heads.
_FAMILIARITY = 2900  # With the slice that leaves out a none label's score.
_LAYER = 4000
_DISTANCE_BIAS = 1000  # What MPNet adds to such a layer.
_UNUSUAL_LAYER = 11000  # Any other layer than BERT's or MPNet's.
_WIDENING = 100  # The op that turns a float16 matrix into float32.
_BALANCING = 460  # The ops before each product with an integer matrix.
_LOOKUP = 720  # The ops that look rows up in an integer table.
_DECODING = 3200  # The ops that turn a token's codes into its vector.
_ROTATION = 4 * 32 * 32  # The one matrix with which `balance` rotates channels.


class FileSize:
    """Gives, for a config, the most bytes that a model's `inputs="text"` export can have.

    It is within 2% for encoders of plain Transformer layers in files of a megabyte or more, and
    looser for others. A classifier is taken to have `familiarity`.

    Args:
        model: A model with the same task, labels, options and `max_length`.
        tokenizer: The tokenizer that the file will hold. Building its tables takes a moment.
        quantization: As for `export_tflite`.
    """

    def __init__(self, model: TaskModel, tokenizer: Tokenizer, quantization: str | None) -> None:
        self._quantization = "float32" if quantization is None else quantization
        checks.check_choice("quantization", self._quantization, QUANTIZATIONS)
        text_file.check_task(model)
        heads = list(model.named_heads().values())
        self._outputs = [head.units for head in heads]
        self._pools = bool(heads) and model.text_task.parts[0].per_text
        self._pools &= model.options.get("pooling") != "mean"
        self._fixed = _without_network(model, tokenizer) + _ENDS
        self._has_familiarity = model.text_task.has_classes
        if self._has_familiarity:
            self._outputs.append(self._outputs[0])  # Familiarity has a centre for each class.
            self._fixed += _FAMILIARITY

    def __call__(self, config: BertConfig) -> int:
        tally = _Tally(self._quantization, config.use_bias)
        width = config.hidden_dim
        table_width = config.embedding_dim or width
        if config.token_codes:
            tally.codes(config)
        else:
            tally.table(config.vocabulary_size, table_width)
        if config.position_type in ("learned", "sinusoidal"):
            is_learned = config.position_type == "learned"
            for _ in range(1 + bool(config.num_decoder_layers)):
                positions = config.max_sequence_length + config.position_offset
                place_width = width if config.block == "mobilebert" else table_width
                tally.table(positions, place_width, is_learned)
        _add_layers(tally, config)
        if config.pooler and self._pools:
            tally.dense(width, width)
        # The rest of the encoder is norms and segment vectors, in float32.
        unused = config.pooler * (not self._pools) * (width + 1) * width
        rest = config.count_params() - unused - tally.parameters
        if (config.head_norm and self._outputs) or (config.hidden_head and self._pools):
            tally.dense(width, width)
            tally.bytes += 8 * width * config.head_norm
        for units in self._outputs:
            tally.dense(width, units, is_output=True)
        if self._has_familiarity:
            tally.bytes += config.vocabulary_size  # A byte for each token says if it is readable.
        return self._fixed + 4 * rest + tally.total()


def _add_layers(tally: "_Tally", config: BertConfig) -> None:
    width, inner, depth = config.hidden_dim, config.intermediate_dim, config.num_layers
    attentions, feed_forwards = (
        config.num_groups if config.sharing in ("all", part) else depth
        for part in ("attention", "feed_forward")
    )
    if narrow := config.bottleneck_dim:
        tally.dense(3 * (config.embedding_dim or width), width)
        shapes = [(width, narrow), (narrow, narrow)] * 3 + [(narrow, width)]
        shapes += [(narrow, inner), (inner, narrow)] * config.num_feed_forwards
        # MobileBERT has no true norms, by which `quantize` tells inner layers from output layers,
        # so its last block's matrices are counted at the larger size of output layers.
        for shape in shapes:
            tally.dense(*shape, attentions - 1, depth - 1)
            tally.dense(*shape, is_output=True)
        tally.bytes += depth * config.num_feed_forwards * _UNUSUAL_LAYER
        return
    if config.embedding_dim:
        tally.dense(config.embedding_dim, width)
    if config.relative_attention == "disentangled":  # DeBERTa projects its distance vectors too.
        tally.table(config.relative_buckets, width)
        tally.bytes += depth * _BALANCING
    if config.relative_attention:  # The bucket of each distance, or the scores that they stand for.
        per_distance = config.num_heads if config.relative_attention == "bias" else 1
        tally.bytes += 4 * per_distance * (2 * config.max_relative_distance + 1)
    if config.conv_kernel_size:
        tally.dense(config.conv_kernel_size * width, width)
        tally.bytes += _UNUSUAL_LAYER
    attended = attention_width(width, config.num_heads, config.head_dim)
    tally.dense(width, 3 * attended, attentions, depth)
    tally.dense(attended, width, attentions, depth)
    tally.dense(width, inner * (1 + config.gated_feed_forward), feed_forwards, depth)
    tally.dense(inner, width, feed_forwards, depth)
    # The converter folds the norm before a dense layer into its bias, and not all norms are shared.
    norms = config.num_groups if config.sharing == "all" else depth
    tally.bytes += 4 * inner * (norms - feed_forwards)
    tally.bytes += 4 * 3 * attended * (norms - attentions) * config.pre_norm
    # Other parameters, of a decoder or of relative attention, are left to be counted as float32.
    is_plain = not (config.is_relative or config.causal or config.num_decoder_layers)
    adds_bias = config.relative_attention == "bias" and len(config.changed(LAYER_OPTIONS)) == 1
    is_plain &= config.has_bert_layers or adds_bias
    layers = depth + 2 * config.num_decoder_layers
    tally.bytes += layers * (_LAYER + _DISTANCE_BIAS * adds_bias if is_plain else _UNUSUAL_LAYER)


class _Tally:
    """Adds up matrices as `quantize` stores them."""

    def __init__(self, quantization: str, use_bias: bool) -> None:
        self.quantization, self._use_bias = quantization, use_bias
        self.bytes = self.parameters = 0
        self._zero_points: set[int] = set()  # Row counts: equal lists of zeros are stored once.

    def table(self, rows: int, width: int, is_learned: bool = True) -> None:
        self.parameters += rows * width * is_learned
        if self._add(rows, width, 1, is_learned):
            self.bytes += 2 * rows + _LOOKUP

    def codes(self, config: BertConfig) -> None:
        """A quantized table's integers keep their sizes. Its few floats are left uncounted here."""
        tokens = config.vocabulary_size
        codes = sum(code_rows(tokens, config.refined_tokens)) * (config.token_codes or 0)
        self.parameters += codes + 2 * tokens
        self.bytes += codes + tokens * (3 if tokens < 2**15 else 5) + _DECODING

    def dense(
        self, inputs: int, units: int, copies: int = 1, uses: int = 1, is_output: bool = False
    ) -> None:
        """Counts `copies` layers of one shape, which the network applies `uses` times in all."""
        self.parameters += copies * (inputs + self._use_bias) * units
        self.bytes += copies * 4 * units
        if self.quantization == "int4" and min(inputs, units) < SMALLEST_SIDE:
            self.bytes += copies * (2 * inputs * units + _WIDENING)
        elif self._add(units, inputs, copies, not is_output):
            # A scale for each unit, and a mean and a factor for each input.
            self.bytes += copies * 4 * (units + 2 * inputs) + uses * _BALANCING
            self._zero_points.add(units)

    def _add(self, rows: int, width: int, copies: int, may_be_int4: bool) -> bool:
        """Counts the values, and returns whether they are stored as integers."""
        count = copies * rows * width
        if self.quantization == "float32" or min(rows, width) < SMALLEST_SIDE:
            self.bytes += 4 * count
            return False
        if self.quantization == "float16":
            self.bytes += 2 * count + copies * _WIDENING
            return False
        is_small = self.quantization == "int4" and may_be_int4 and width % 2 == 0
        self.bytes += count // 2 if is_small else count
        return True

    def total(self) -> int:
        return self.bytes + 8 * sum(self._zero_points) + _ROTATION * bool(self._zero_points)


def _without_network(model: TaskModel, tokenizer: Tokenizer) -> int:
    """The bytes of all but the network, found by writing a file around an empty graph."""
    task, graph = model.text_task, Graph()
    writer = Writer(graph, graph.main)

    def tensor(name: str, dtype: str, shape: list[int]) -> int:
        number = writer.add_input(arrays.placeholder(dtype, len(shape)), shape)
        graph.tensors[number].name = name.encode()
        return number

    whole = [part.export_output for part in task.parts if part.per_text]
    whole += [familiarity.OUTPUT] * task.has_classes
    per_token = task.span_rule.outputs if task.span_rule else ()
    graph.main.inputs = [tensor(name, "int32", [1, -1]) for name in task.export_inputs]
    graph.main.outputs = [tensor(name, "float32", [1, 1]) for name in whole]
    graph.main.outputs += [tensor(name, "float32", [1, -1, 1]) for name in per_token]

    tokenizer = tokenizer.limited(model.max_length, task.need_tokenizer().keep, announce=False)
    text = TextInput(tokenizer, task.needs_pairs or model.fit_record.on_pairs, None)
    text.surround(graph, task.span_rule, model.threshold)
    settings = text_file.with_text_input(settings_for(model, None), text)
    with tempfile.TemporaryDirectory() as folder:
        text_file.pack(graph, task, settings, path := Path(folder, "rest.tflite"))
        return path.stat().st_size
