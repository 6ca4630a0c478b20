"""A TFLite model opened for editing."""

import hashlib
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Op = schema.BuiltinOperator
Operator: TypeAlias = schema.OperatorT
_RUNTIME = b"min_runtime_version"
_TYPES = {name.lower(): code for name, code in vars(schema.TensorType).items() if name.isupper()}


class Graph:
    """A model's main subgraph. Tensors are referred to by their numbers, as in the file.

    Without `content`, it starts empty.
    """

    def __init__(self, content: bytes | None = None) -> None:
        main = schema.SubGraphT(tensors=[], operators=[])
        empty = schema.ModelT(3, [], [main], buffers=[schema.BufferT()])
        self.model = schema.ModelT.InitFromPackedBuf(content, 0) if content else empty
        # The bodies of loops and branches are carried along as they are.
        self.main, *self.bodies = self.model.subgraphs
        self.main.inputs, self.main.outputs = _ints(self.main.inputs), _ints(self.main.outputs)
        self.tensors: list[schema.TensorT] = self.main.tensors
        self.operators: list[Operator] = self.main.operators
        for operator in self.operators:
            operator.inputs, operator.outputs = _ints(operator.inputs), _ints(operator.outputs)
        #: Named blobs to store beside the graph. The converter's are dropped, since edits would
        #: make them stale, except for the oldest runtime's version.
        self.metadata: dict[bytes, bytes] = {}
        for entry in self.model.metadata or ():
            if entry.name == _RUNTIME:
                self.require_runtime(bytes(self.model.buffers[entry.buffer].data).decode())
        self._buffer_with: dict[bytes, int] = {}
        self._added: dict[Any, int] = {}
        self._merge_equal_constants()

    def require_runtime(self, version: str) -> None:
        """Raises the oldest version of the runtime that the file says it runs on."""
        versions = self.metadata.get(_RUNTIME, b"0").decode(), version.rstrip("\0") or "0"
        self.metadata[_RUNTIME] = max(versions, key=lambda x: _ints(x.split("."))).encode()

    def _merge_equal_constants(self) -> None:
        """Makes one tensor of the copies that the converter writes for each use of a weight."""
        first: dict[Any, int] = {}
        merged = {}
        for number, tensor in enumerate(self.tensors):
            if (data := self._data(tensor)) is not None:
                tensor.buffer = self.add_buffer(data)
                key = tensor.buffer, tensor.type, tuple(_ints(tensor.shape))
                merged[number] = first.setdefault(key, number)
        for operator in self.operators:
            operator.inputs = [merged.get(number, number) for number in operator.inputs]

    def add_buffer(self, values: np.ndarray) -> int:
        """Returns the number of a buffer that holds `values`. Equal bytes are stored once."""
        data = np.ascontiguousarray(values).reshape(-1).view("uint8")
        digest = hashlib.sha256(data.data).digest()
        if digest not in self._buffer_with:
            self._buffer_with[digest] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=data))
        return self._buffer_with[digest]

    def kind(self, operator: Operator) -> int:
        """The operator's `Op`."""
        code = self.model.operatorCodes[operator.opcodeIndex]
        return max(code.builtinCode, code.deprecatedBuiltinCode)

    def _data(self, tensor: schema.TensorT) -> np.ndarray | None:
        """The bytes of a constant, or `None` for a tensor that is computed."""
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None

    def names(self, numbers: list[int]) -> list[str]:
        return [self.tensors[number].name.decode() for number in numbers]

    def describe(self, number: int) -> tuple[str, list[int]]:
        """A tensor's dtype and shape, with -1 for lengths that are found when the graph runs."""
        tensor = self.tensors[number]
        dtype = next(name for name, code in _TYPES.items() if code == tensor.type)
        return dtype, _ints(tensor.shapeSignature) or _ints(tensor.shape)

    def is_constant(self, number: int) -> bool:
        return self._data(self.tensors[number]) is not None

    def constant(self, number: int) -> np.ndarray | None:
        """The values of a constant of any of NumPy's types, or `None` for a computed tensor."""
        (dtype, shape), data = self.describe(number), self._data(self.tensors[number])
        return None if data is None else data.view(dtype).reshape(shape)

    def floats(self, number: int) -> np.ndarray | None:
        """The values of a float32 constant, or `None` for any other tensor."""
        if number < 0 or self.tensors[number].type != _TYPES["float32"]:
            return None
        return self.constant(number)

    def integer(self, number: int) -> int | None:
        """The value of a constant that holds one int32, or `None` for any other tensor."""
        is_one = self.describe(number) in (("int32", []), ("int32", [1]))
        data = self._data(self.tensors[number]) if is_one else None
        return None if data is None else int(data.view("<i4")[0])

    def add_constant(
        self, values: np.ndarray, scales: np.ndarray | None = None, dtype: str | None = None
    ) -> int:
        """Adds a constant tensor, or finds an equal one, and returns its number.

        `scales` holds, for quantized values, one scale for each row or one for them all.
        With `dtype="int4"`, int8 values are stored two to a byte, the first in the low half.
        """
        dtype = dtype or values.dtype.name
        packed = values[:, ::2] & 15 | values[:, 1::2] << 4 if dtype == "int4" else values
        buffer = self.add_buffer(packed)
        key = buffer, dtype, values.shape, None if scales is None else scales.tobytes()
        if key not in self._added:
            self._added[key] = self._add(dtype, scales, shape=values.shape, buffer=buffer)
        return self._added[key]

    def add_computed(self, dtype: str, shape: list[int]) -> int:
        """Adds a computed tensor of a fixed shape."""
        return self._add(dtype, None, shape=shape)

    def add_like(
        self, like: int, dtype: str = "float32", scales: Any = None, width: int | None = None
    ) -> int:
        """Adds a computed tensor with another's shape, or that shape with a new last axis."""
        shapes = [self.tensors[like].shape, self.tensors[like].shapeSignature]
        shape, signature = (
            None if axes is None else [*_ints(axes[:-1]), width or int(axes[-1])] for axes in shapes
        )
        return self._add(dtype, scales, shape=shape, shapeSignature=signature)

    def add_rows(self, like: int, width: int) -> int:
        """Adds a computed tensor that holds a matrix's values in rows of another width."""
        tensor = self.tensors[like]
        dynamic = tensor.shapeSignature is not None and -1 in tensor.shapeSignature
        shape = [int(np.prod(tensor.shape)) // width, width]
        return self._add(
            "float32", None, shape=shape, shapeSignature=[-1, width] if dynamic else None
        )

    def _add(self, dtype: str, scales: Any, **fields: Any) -> int:
        tensor = schema.TensorT(type=_TYPES[dtype], hasRank=True, **fields)
        if scales is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.asarray(scales, "float32"), zeroPoint=np.zeros(len(scales), "int64")
            )
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def opcode(self, kind: int, version: int) -> int:
        """The index of an `Op` in the file's list of them, to which it is added if need be."""
        codes = self.model.operatorCodes
        for number, code in enumerate(codes):
            if (code.builtinCode, code.version) == (kind, version):
                return number
        old_kind = min(kind, Op.PLACEHOLDER_FOR_GREATER_OP_CODES)
        codes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=old_kind, builtinCode=kind, version=version)
        )
        return len(codes) - 1

    def operator(
        self, kind: int, inputs: list[int], output: int, options: Any = None, version: int = 1
    ) -> Operator:
        """Makes an operator, which the caller then places in `operators`."""
        operator = schema.OperatorT(self.opcode(kind, version), inputs, [output])
        if options is not None:
            name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            operator.builtinOptions = options
        return operator

    def serialize(self, extra_outputs: list[int] | None = None) -> bytes:
        """Writes the tensors that are in use, and only the names of inputs and outputs.

        The signature calls each of `extra_outputs` by its number.
        """
        inputs = {self.tensors[number].name: number for number in self.main.inputs}
        outputs = {self.tensors[number].name: number for number in self.main.outputs}
        outputs |= {str(number).encode(): number for number in extra_outputs or ()}
        names = {number: name for name, number in (inputs | outputs).items()}
        used = {n for operator in self.operators for n in operator.inputs + operator.outputs}
        kept = sorted((used | set(names)) - {-1})
        renumbered = {-1: -1} | {old: new for new, old in enumerate(kept)}

        buffers: list[Any] = [schema.BufferT()]  # TFLite reserves buffer 0 for "no data".
        places = {id(None): 0}

        def store(data: Any) -> int:
            if id(data) not in places:
                places[id(data)] = len(buffers)
                buffers.append(_AlignedBuffer(data))
            return places[id(data)]

        tensors = [
            _compact(self.tensors[n], names.get(n), store(self._data(self.tensors[n])))
            for n in kept
        ]
        inner = [operator for body in self.bodies for operator in body.operators or ()]
        codes = sorted({operator.opcodeIndex for operator in self.operators + inner})
        bodies = [
            _with(
                body,
                tensors=[_compact(x, None, store(self._data(x))) for x in body.tensors],
                operators=[
                    _with(x, opcodeIndex=codes.index(x.opcodeIndex)) for x in body.operators or ()
                ],
            )
            for body in self.bodies
        ]
        operators = [
            _with(
                operator,
                opcodeIndex=codes.index(operator.opcodeIndex),
                inputs=[renumbered[n] for n in operator.inputs],
                outputs=[renumbered[n] for n in operator.outputs],
            )
            for operator in self.operators
        ]
        ends = [
            [schema.TensorMapT(name, renumbered[number]) for name, number in side.items()]
            for side in (inputs, outputs)
        ]
        numbers = [[entry.tensorIndex for entry in side] for side in ends]
        metadata = [
            schema.MetadataT(name, store(np.frombuffer(data, "uint8")))
            for name, data in self.metadata.items()
        ]
        model = schema.ModelT(
            version=self.model.version,
            operatorCodes=[self.model.operatorCodes[number] for number in codes],
            subgraphs=[schema.SubGraphT(tensors, *numbers, operators, "main"), *bodies],
            description="keras_bert_blocks",
            buffers=buffers,
            metadata=metadata,
            signatureDefs=[schema.SignatureDefT(*ends, "serving_default", 0)],
        )
        # The builder grows by doubling, which wastes memory, so it starts with enough room.
        size = sum(len(buffer.data) for buffer in buffers[1:]) + 400 * len(tensors) + 4096
        builder = _SharingBuilder(size)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(memoryview(builder.Bytes)[builder.Head() :])


def activation_of(operator: Operator) -> int:
    """The `ActivationFunctionType` that is fused into an operator. Most kinds cannot have one."""
    return getattr(operator.builtinOptions, "fusedActivationFunction", 0)


class _AlignedBuffer(schema.BufferT):
    """A buffer aligned to 16 bytes. The schema asks for that, but its generated Python omits it."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class _SharingBuilder(flatbuffers.Builder):
    """Writes each distinct shape or list of zero points once. Many tensors have the same few."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._written: dict[Any, int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype not in ("int32", "int64"):
            return super().CreateNumpyVector(x)
        if (key := (x.dtype, x.tobytes())) not in self._written:
            self._written[key] = super().CreateNumpyVector(x)
        return self._written[key]


def _compact(tensor: schema.TensorT, name: bytes | None, buffer: int) -> schema.TensorT:
    """A copy to write, with shapes that `_SharingBuilder` can share and no empty quantization."""
    shape, signature = (
        None if axes is None else np.array(axes, "int32")
        for axes in (tensor.shape, tensor.shapeSignature)
    )
    scaled = tensor.quantization is not None and tensor.quantization.scale is not None
    return _with(
        tensor,
        name=name,
        buffer=buffer,
        shape=shape,
        shapeSignature=signature,
        quantization=tensor.quantization if scaled else None,
    )


def _with(table: Any, **changes: Any) -> Any:
    """A changed copy of any of the schema's tables."""
    return type(table)(**{**vars(table), **changes})


def _ints(values: Any) -> list[int]:
    return [] if values is None else [int(value) for value in values]
