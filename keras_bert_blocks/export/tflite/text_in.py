"""Puts the tokenizer before a graph and the decoding after it, so that it takes text.

Only the file's inputs and outputs have fixed shapes. Between them, lengths follow the text.

A buffer holds a text, or else a request (see `runtime.text_runtime`): a marker, a count, that many
token ids, and then a text. The network then reads the ids, and the text is only tokenized. A second
signature would be plainer, but would break apps that ask LiteRT for the file's one signature.
"""

from collections.abc import Mapping

import numpy as np

from bert_blocks.runtime.text_runtime import ADDED_OUTPUTS, LISTED_TOKENS, MARKER, TOKENS_OUTPUT
from bert_blocks.tasks.custom import TOKEN_INPUTS
from bert_blocks.tasks.shared import familiarity
from bert_blocks.tasks.shared.rejection import LABEL_OUTPUT
from bert_blocks.text.spans import SpanRule
from bert_blocks.text.tokenizer import Tokenizer
from keras_bert_blocks.export.tflite.graph import Graph
from keras_bert_blocks.export.tflite.writer import Writer
from keras_bert_blocks.graph_tokenizer import arrays, characters, spans, tokenizing
from keras_bert_blocks.graph_tokenizer.arrays import Array, minimum, where

#: A token of any script takes fewer bytes on average, so a full buffer has enough tokens.
BYTES_PER_TOKEN = 16


class TextInput:
    """The arrays that lead from the bytes of one text, or of a pair, to a model's inputs."""

    def __init__(self, tokenizer: Tokenizer, is_pair: bool, sequence_length: int | None) -> None:
        self.tokenizer, self.is_pair = tokenizer, is_pair
        self.max_bytes = BYTES_PER_TOKEN * tokenizer.max_length
        names = ("text", "text_pair")[: 1 + is_pair]
        self._buffers = {name: arrays.placeholder("uint8", 1) for name in names}
        as_integers = [buffer.astype("int32") for buffer in self._buffers.values()]
        is_text = (as_integers[0][: len(MARKER)] != np.array(list(MARKER))).any()
        texts, requested = zip(*(self._split_buffer(x, is_text) for x in as_integers), strict=True)
        data = arrays.concatenate([[characters.END], *texts])
        self.source = characters.decode_utf8(data)
        self.tokens = tokenizing.tokenize_bytes(data, self.source.text, tokenizer.backend)

        ids = _choose(is_text, self.tokens.ids, arrays.concatenate([[-1], *requested]))
        if is_pair or sequence_length:
            # GPT-2 adds no special tokens, so an empty text would have no token at all.
            batch = tokenizing.assemble(ids, tokenizer, is_pair, sequence_length, 1)
        else:
            batch = tokenizing.assemble_one(ids, tokenizer)
        # Requested tokens lie nowhere in the text, so they have no origins, and make no spans.
        self.batch = batch._replace(origins=batch.origins * is_text.astype("int32"))
        is_cut = self.batch.truncated | (data.max() == characters.FULL)
        self.truncated = is_cut.astype("int32").reshape(1)

    def _split_buffer(self, buffer: Array, is_text: Array) -> tuple[Array, Array]:
        """The bytes of a buffer's text, and the ids that it requests followed by a boundary."""

        def int32_at(places: Array) -> Array:
            """Reads little-endian numbers. Three bytes hold any count or id."""
            return (buffer[places + np.arange(3)] * 256 ** np.arange(3)).sum()

        count = minimum(int32_at(arrays.as_array(len(MARKER))), self.tokenizer.max_length)
        count, first_id = where(is_text, 0, count), len(MARKER) + 4
        numbers = arrays.arange(count + 1)
        ids = minimum(int32_at(numbers[:, None] * 4 + first_id), self.tokenizer.vocabulary_size - 1)

        data = characters.until_padding(buffer)
        size = arrays.size(data)
        start = where(is_text, 0, minimum(count * 4 + first_id, size - 1))
        return data[arrays.arange(size - start) + start], where(numbers < count, ids, -1)

    def listed_tokens(self) -> Array:
        """`[4, LISTED_TOKENS]`: each token's id, start, end and word. The id is -1 if unused."""
        places = minimum(np.arange(1, LISTED_TOKENS + 1), arrays.size(self.tokens.ids) - 1)
        ids, starts, ends, words = (column[places] for column in self.tokens)
        table = arrays.concatenate([ids, starts, ends, words]).reshape(4, LISTED_TOKENS)
        # The boundary before the text counts as a character, and as word number 1.
        return (table - np.array([[0], [1], [1], [2]])).reshape(4, LISTED_TOKENS)

    def alone(self, outputs: Mapping[str, Array], max_bytes: int) -> bytes:
        """A file with no model in it, which gives some of these arrays."""
        graph = Graph()
        self._finish(self._start(graph, max_bytes), outputs)
        return graph.serialize()

    def surround(self, graph: Graph, rule: SpanRule | None, threshold: float | None = None) -> None:
        """Changes a graph that takes token ids into one that takes text.

        With a classifier's `threshold`, it also gives the label, or -1 for a text below that.
        """
        inputs, served = (
            dict(zip(graph.names(numbers), numbers, strict=True))
            for numbers in (graph.main.inputs, graph.main.outputs)
        )
        inner, graph.operators[:] = list(graph.operators), []
        writer = self._start(graph, self.max_bytes)
        graph.main.inputs += [number for name, number in inputs.items() if name not in TOKEN_INPUTS]
        used = {number for operator in inner for number in operator.inputs}
        inputs = {
            name: number
            for name, number in inputs.items()
            if number in used and name in TOKEN_INPUTS
        }
        fed = writer.write([self.batch.inputs[name] for name in inputs])
        renumbered = dict(zip(inputs.values(), fed, strict=True))
        for operator in inner:
            operator.inputs = [renumbered.get(number, number) for number in operator.inputs]
        graph.operators += inner

        logits, outputs = {}, {}
        for name, number in served.items():
            if name in ADDED_OUTPUTS:
                raise ValueError(f"A file that takes text has its own `{name}`. Rename the output.")
            dtype, shape = graph.describe(number)
            values = arrays.placeholder(dtype, len(shape))
            writer.tensors[values] = number
            if rule is not None and name in rule.outputs:
                logits[name] = values, shape[2:]
            elif -1 in shape[1:]:
                raise ValueError(
                    f"A file that takes text has fixed shapes, but the model's `{name}` grows "
                    "with the text. Pass `sequence_length`, or export it for token ids."
                )
            else:
                outputs[name] = values.reshape(1, *shape[1:])
        length = self.tokenizer.max_length
        if rule is not None:
            most = rule.most_spans(length - self.tokenizer.template.size(False))
            places = spans.Places(self.source, self.tokens, self.batch)
            read = outputs | {name: values for name, (values, _) in logits.items()}
            found, scores = spans.find(rule, places, read, most)
            outputs |= {"spans": found.reshape(most, 3), "span_scores": scores.reshape(most)}
        # Some apps read outputs by their position, so new ones go last.
        outputs |= {"truncated": self.truncated, TOKENS_OUTPUT: self.listed_tokens()}
        for name, (values, axes) in logits.items():
            rows = values.reshape(-1, *axes)
            last_repeated = minimum(np.arange(length), arrays.size(rows) - 1)
            outputs[name] = rows[last_repeated].reshape(1, length, *axes)
        if threshold is not None:
            label = outputs["scores"].argmax()
            if familiarity.OUTPUT in outputs:
                label = where(outputs[familiarity.OUTPUT] < float(threshold), -1, label)
            outputs[LABEL_OUTPUT] = label.reshape(1)
        self._finish(writer, outputs)

    def _start(self, graph: Graph, max_bytes: int) -> Writer:
        writer = Writer(graph, graph.main)
        graph.main.inputs = [writer.add_input(x, [max_bytes]) for x in self._buffers.values()]
        graph.require_runtime("2.12.0")  # The oldest that such a file has been run on.
        return writer

    def _finish(self, writer: Writer, outputs: Mapping[str, Array]) -> None:
        writer.subgraph.outputs = writer.write(list(outputs.values()))
        for name, array in (self._buffers | dict(outputs)).items():
            writer.subgraph.tensors[writer.tensors[array]].name = name.encode()


def _choose(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """One of two arrays, whose lengths may differ."""
    size = arrays.size(chosen)
    places = arrays.arange(where(condition, size, arrays.size(otherwise)))
    return arrays.concatenate([chosen, otherwise])[places + where(condition, 0, size)]
