"""Other ways to run int8 in LiteRT: `python benchmarks/speed/int8_designs.py DATA FOLDER`.

`run.py` leaves such a folder after an int8 job. Each design reads SST-2 dev, one text a call.
"""

import sys
import time
from pathlib import Path

import numpy as np
import ours
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from jobs import JOBS, THREADS, read_texts
from run import accuracy

from bert_blocks.runtime.interpreter import Runtime, as_inputs
from keras_bert_blocks.export.tflite.convert import convert
from keras_bert_blocks.export.tflite.graph import Graph, Op
from keras_bert_blocks.export.tflite.quantize import to_integers
from keras_bert_blocks.layers import scoring

LENGTH = 64  # It holds every sentence.


def with_static_scales(graph, samples):
    """Fixes the scales around each product at the largest values that the samples give."""
    products = [
        x
        for x in graph.operators
        if graph.kind(x) == Op.FULLY_CONNECTED and graph.describe(x.inputs[1])[0] == "int8"
    ]
    ends = sorted({number for x in products for number in (x.inputs[0], x.outputs[0])})
    runtime = Runtime(graph.serialize(ends))
    outputs = [runtime.run([sample]) for sample in samples]
    scale = {n: max(np.abs(each[str(n)]).max() for each in outputs) / 127 for n in ends}
    for product in products:
        (x, kernel, bias), (y,) = product.inputs, product.outputs
        steps = scale[x] * graph.tensors[kernel].quantization.scale
        bias = graph.add_constant(np.rint(graph.floats(bias) / steps).astype("int32"), steps)
        whole_x, whole_y = (graph.add_like(n, "int8", [scale[n]]) for n in (x, y))
        product.inputs, product.outputs = [whole_x, kernel, bias], [whole_y]
        product.builtinOptions = schema.FullyConnectedOptionsT(
            product.builtinOptions.fusedActivationFunction
        )
        place = graph.operators.index(product)
        graph.operators[place : place + 1] = [
            graph.operator(Op.QUANTIZE, [x], whole_x),
            product,
            graph.operator(Op.DEQUANTIZE, [whole_y], y, version=2),
        ]
    return graph.serialize()


def all_integers(model, samples):
    """The converter's own full-integer file, of a fixed length and with a mask that int8 holds."""
    scoring.MASKED_SCORE = -30
    names = model.text_task.export_inputs
    specs = [tf.TensorSpec([1, LENGTH], "int32", name) for name in names]
    serve = tf.function(lambda *x: model.serve(dict(zip(names, x, strict=True))), specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([serve.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    padded = [as_inputs([sample], LENGTH) for sample in samples]
    converter.representative_dataset = lambda: ([row[name] for name in names] for row in padded)
    graph = Graph(converter.convert())
    for number, name in zip(graph.main.inputs, names, strict=True):
        graph.tensors[number].name = name.encode()
    return graph.serialize()


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    model = ours.load(folder, "float32")
    samples = model.tokenizer.encode(read_texts(JOBS["fit-distilbert"], data)[0][:32])
    texts, labels = read_texts(JOBS["predict-distilbert"], data)
    graph = convert(model, None)
    to_integers(graph, "int8", samples)
    designs = {
        "as exported": graph.serialize(),
        "static scales": with_static_scales(graph, samples),
        "all integers": all_integers(model, samples),
    }
    runtimes = {name: Runtime(content, THREADS) for name, content in designs.items()}
    seconds, outputs = dict.fromkeys(designs, 0.0), {name: [] for name in designs}
    for start in range(0, len(texts), 100):  # In turn, so that all meet the same noise.
        encodings = model.tokenizer.encode(texts[start : start + 100])
        for name, runtime in runtimes.items():
            began = time.perf_counter()
            outputs[name] += [next(iter(runtime.run([x]).values()))[0] for x in encodings]
            seconds[name] += time.perf_counter() - began
    for name in designs:
        score = accuracy(np.array(outputs[name]), labels, folder)
        print(f"| {name} | {1000 * seconds[name] / len(texts):.1f} ms | {score:.1%} |")
