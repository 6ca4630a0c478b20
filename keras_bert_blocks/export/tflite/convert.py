"""From a float32 Keras model to a float32 TFLite graph of builtin ops."""

import re

from bert_blocks.quiet import quiet
from bert_blocks.tasks.custom import CustomTask
from bert_blocks.tasks.shared.familiarity import OUTPUT as FAMILIARITY
from keras_bert_blocks.export.portable import Exportable, further_inputs
from keras_bert_blocks.export.tflite.graph import Graph
from keras_bert_blocks.export.tflite.simplify import simplify
from keras_bert_blocks.layers.common import Tensor
from keras_bert_blocks.layers.variants.tiles import without_loops
from keras_bert_blocks.models import TaskModel


def convert(
    model: Exportable,
    sequence_length: int | None,
    takes_text: bool = False,
    keeps_kernels: bool = False,
) -> Graph:
    """Traces `model.serve`, on inputs of `[1, sequence_length]`, or else of any shape.

    Args:
        takes_text: Whether a tokenizer will feed it one text at a time. Otherwise, it is made to
            suit MediaPipe.
        keeps_kernels: Whether to stop the converter from folding a norm's scale into the next
            kernel, which would move weights off the int4 grid that `shrink` trained them on.
    """
    import tensorflow as tf
    from tensorflow.lite.python.convert_phase import ConverterError

    names: list[str] = []
    further = further_inputs(model)
    input_names = [*model.text_task.export_inputs, *further]

    def serve(*tensors: Tensor) -> list[Tensor]:
        inputs = dict(zip(input_names, tensors, strict=True))
        if not takes_text and sequence_length is None and cuts_in_graph(model):
            inputs = _truncated(inputs, model)
        if takes_text and not isinstance(model.text_task, CustomTask):
            del inputs["padding_mask"]  # One text has no padding.
            # Left to itself, the encoder takes the length from the token vectors' shape. XNNPACK
            # has no op for that, so its part of the graph would be cut in two.
            inputs["position_ids"] = tf.range(tf.shape(inputs["token_ids"])[1])
        outputs = model.serve(inputs)
        names[:] = outputs
        if takes_text:
            return list(outputs.values())
        if FAMILIARITY in outputs:  # MediaPipe takes it for a second head, which needs two axes.
            outputs[FAMILIARITY] = tf.expand_dims(outputs[FAMILIARITY], 1)
        if model.text_task.per_text:
            # MediaPipe fails on an output whose last op is a reshape to a computed shape.
            return [tf.reshape(x, [-1, x.shape[-1]]) for x in outputs.values()]
        return list(outputs.values())

    shape = [1 if takes_text or sequence_length else None, sequence_length]
    specs = [tf.TensorSpec(shape, "int32", name) for name in model.text_task.export_inputs]
    specs += [tf.TensorSpec([shape[0], *x.shape], x.dtype, name) for name, x in further.items()]
    with without_loops():
        function = tf.function(
            serve, input_signature=specs, autograph=False
        ).get_concrete_function()
    with quiet():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        converter._experimental_disable_fuse_mul_and_fc = keeps_kernels
        try:
            graph = Graph(converter.convert())
        except ConverterError as error:
            lacking = re.search(r"(?:TF Select|Custom) ops: (.*)", str(error))
            fixed = "" if sequence_length else "pass `sequence_length`, as recurrent layers need; "
            raise ValueError(
                f"TFLite's builtin ops cannot express {lacking[1] if lacking else 'this model'}. "
                f"To go on, {fixed}replace the layer at fault, or use `export_saved_model`."
            ) from error
    ends = zip(
        graph.main.inputs + graph.main.outputs,
        [*input_names, *names],
        strict=True,
    )
    for number, name in ends:
        graph.tensors[number].name = name.encode()
    simplify(graph)
    graph.require_runtime("2.12.0")  # The oldest that the tests run, and Flutter's on iOS.
    return graph


def cuts_in_graph(model: Exportable) -> bool:
    """Whether a dynamic graph that takes ids cuts long rows itself, as MediaPipe expects."""
    if not isinstance(model, TaskModel) or model.tokenizer is None:
        return False
    return model.text_task.per_text and not model.config.summary_is_last


def _truncated(inputs: dict[str, Tensor], model: Exportable) -> dict[str, Tensor]:
    """Cuts each row as the tokenizer cuts one text."""
    import tensorflow as tf

    tokenizer = model.text_task.need_tokenizer()
    template, limit = tokenizer.template, model.max_length
    room = limit - template.size(pair=False)
    head = len(template.start) + {"head": room, "tail": 0, "both": room // 4}[tokenizer.keep]
    mask = inputs["padding_mask"]
    excess = tf.maximum(tf.reduce_sum(mask, axis=1, keepdims=True) - limit, 0)
    positions = tf.range(tf.minimum(tf.shape(mask)[1], limit))[None]
    positions += tf.cast(positions >= head, "int32") * excess
    return {name: tf.gather(x, positions, batch_dims=1) for name, x in inputs.items()}
