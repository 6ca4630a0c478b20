"""A model's blocks as a functional graph, the only kind that Keras can list and draw in full."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import keras

from keras_bert_blocks.layers.common import Shape, Tensor
from keras_bert_blocks.layers.heads import NSPHead

if TYPE_CHECKING:
    from keras_bert_blocks.models.encoder import BertEncoder


def outline(
    model: keras.Model,
    encoder: BertEncoder,
    heads: Iterable[keras.Layer] = (),
    pooled: Iterable[keras.Layer] = (),
) -> keras.Model:
    """Builds a functional model of boxes, for `summary` and `plot_model`.

    The `heads` that are in `pooled` read the pooled vector, and the rest each token's.
    """
    inputs = [keras.Input((None,), dtype="int32", name="token_ids")]
    states = _stack(encoder.embeddings, encoder.transformer, inputs[0])
    if encoder.decoder is not None:
        inputs.append(keras.Input((None,), dtype="int32", name="decoder_token_ids"))
        states = _stack(encoder.decoder_embeddings, encoder.decoder, inputs[1], states)
    vector = keras.KerasTensor((None, states.shape[-1]))
    summary = states if encoder.pooler is None else _box(encoder.pooler, vector.shape)(states)
    if heads and model.options.get("pooling") == "mean":
        summary = keras.layers.GlobalAveragePooling1D(name="mean")(states)
    outputs = []
    for head in heads:
        is_pooled = head in pooled or isinstance(head, NSPHead)
        shape = head.compute_output_spec(vector if is_pooled else states).shape
        outputs.append(_box(head, shape)(summary if is_pooled else states))
    if not outputs or not summary._keras_history.operation._outbound_nodes:
        outputs.append(summary)
    graph = keras.Model(inputs, outputs, name=model.name)
    # The totals under a summary are then the model's own, with its optimizer's.
    graph.source = model
    if model.compiled:
        graph.compiled, graph.optimizer = True, model.optimizer
    return graph


def _stack(
    embeddings: keras.Layer, stack: keras.Layer, token_ids: Tensor, *context: Tensor
) -> Tensor:
    shape, prefix = (None, None, embeddings.hidden_dim), "decoder_" if context else ""
    x = _box(embeddings, shape)(token_ids)
    repeats = stack.num_layers // len(stack.blocks)
    for block in stack.blocks:
        name = prefix + block.name + (f"_x{repeats}" if repeats > 1 else "")
        x = _box(block, shape, name)(x, *context)
    return _box(stack.final_norm, shape, prefix + "final_norm")(x) if stack.pre_norm else x


def _box(layer: keras.Layer, shape: Shape, name: str | None = None) -> keras.Layer:
    # Keras labels a row or a box with the name of its class.
    return type(type(layer).__name__, (_Box,), {})(layer, shape, name or layer.name)


class _Box(keras.Layer):
    """Stands for a layer, so that nothing is traced and the real one joins no graph."""

    def __init__(self, layer: keras.Layer, shape: Shape, name: str) -> None:
        super().__init__(name=name, trainable=layer.trainable, dtype=layer.dtype_policy)
        self.layer, self.shape, self.built = layer, shape, True

    def compute_output_spec(self, *inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, self.compute_dtype)

    def call(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        raise TypeError("An outline is only for showing. Call the model that it came from.")
