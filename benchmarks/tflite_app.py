"""Stands for an app: it runs files with only NumPy and the LiteRT of the Python that runs it.

`tflite_runtimes.py` starts it, with a processor and some files. Beside each FILE, `FILE.in.npz` has
a stack of values for each input, and the stacks of outputs go to `FILE.out.npz`. Inputs and outputs
go by position, as they do in the plugins for Flutter and React Native.
"""

import sys

import numpy as np


def on_interpreter(path, with_xnnpack):
    try:
        from tflite_runtime.interpreter import Interpreter, OpResolverType
    except ImportError:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    kernels = OpResolverType.AUTO if with_xnnpack else plain
    interpreter = Interpreter(path, num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()

    def run(inputs):
        for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
            if tuple(details["shape"]) != values.shape:
                interpreter.resize_tensor_input(details["index"], values.shape)
        interpreter.allocate_tensors()
        for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        return [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]

    return run


def on_gpu(path, in_float32=False, alone=True):
    """With no CPU to fall back on, a file compiles only if the accelerator takes every op."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

    hardware = HardwareAccelerator.GPU | (0 if alone else HardwareAccelerator.CPU)
    options = Options(hardware, gpu_options=GpuOptions(enforce_f32=in_float32))
    model = CompiledModel.from_file(path, options=options)
    if alone and not model.is_fully_accelerated():
        raise RuntimeError(f"Some of {path} would run on the CPU.")
    sources, results = model.create_input_buffers(0), model.create_output_buffers(0)
    details = [buffer.get_tensor_details() for buffer in results]

    def run(inputs):
        for buffer, values in zip(sources, inputs, strict=True):
            buffer.write(values)
        model.run_by_index(0, sources, results)
        return [
            buffer.read(int(np.prod(x["shape"])), np.dtype(x["dtype"])).reshape(x["shape"])
            for buffer, x in zip(results, details, strict=True)
        ]

    return run


PROCESSORS = {
    "cpu": lambda path: on_interpreter(path, with_xnnpack=True),
    "cpu without XNNPACK": lambda path: on_interpreter(path, with_xnnpack=False),
    "gpu": on_gpu,
    "gpu and cpu": lambda path: on_gpu(path, alone=False),
    "gpu in float32": lambda path: on_gpu(path, in_float32=True),
}

if __name__ == "__main__":
    processor, *paths = sys.argv[1:]
    for path in paths:
        run = PROCESSORS[processor](path)
        calls = zip(*np.load(f"{path}.in.npz").values(), strict=True)
        np.savez(f"{path}.out.npz", *map(np.stack, zip(*map(run, calls), strict=True)))
