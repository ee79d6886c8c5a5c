"""Reads a .tflite file as a list of operations. Each tensor's name is its index.

The last operation of LiteRT's SSD detectors decodes and suppresses the boxes. cnnviz does that
itself, from the operation's inputs, which still hold every candidate.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

from cnnviz_cli.models.detectors import Detector
from cnnviz_cli.models.heads import Head
from cnnviz_cli.models.source import Source
from cnnviz_cli.runtime.exported.network import (
    Arrays,
    ExportedNetwork,
    Metadata,
    Op,
    Port,
    blamed,
    content_of,
)
from cnnviz_cli.runtime.survey.graph import Window, by_operation
from cnnviz_cli.runtime.tflite.metadata import read_metadata
from cnnviz_cli.runtime.tflite.parts import (
    DTYPES,
    Part,
    indices,
    is_quantised,
    operation_name,
    real_values,
    values_of,
)
from cnnviz_cli.runtime.tflite.tape import TfliteTape
from cnnviz_cli.support.errors import CnnvizError

OPERATION = "TFLite_Detection_PostProcess"
OUTPUTS = ("offsets", "scores")  # the names that its first two inputs get


def read_detection(model: Any, operator: Any) -> Head:
    """Describes the detector from that operation's anchors and options."""
    options = flexbuffers.Loads(bytes(operator.customOptions))
    anchors = real_values(model, model.subgraphs[0].tensors[operator.inputs[2]])
    assert anchors is not None
    by_class = bool(options.get("use_regular_nms"))
    detector = Detector(
        "offsets",
        OUTPUTS,
        iou=round(options["nms_iou_threshold"], 6),
        across_classes=not by_class,
        most=options["max_detections"],
        least_score=round(options["nms_score_threshold"], 6),
        background="left out",
        best_class_only=not by_class,
        anchors=tuple(np.ravel(anchors).tolist()),
        offset_scales=tuple(options[f"{field}_scale"] for field in "yxhw"),
    )
    return Head.of_detector("boxes", detector, np.size(anchors) // 4, options["num_classes"])


KINDS = by_operation(
    {
        "convolution": ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"),
        "pooling": ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"),
        "reduce": ("MEAN", "REDUCE_MAX"),
        "product": ("FULLY_CONNECTED", "BATCH_MATMUL"),
        "copy": ("CAST", "QUANTIZE", "DEQUANTIZE"),
        "reshape": ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
        "rearrange": ("TRANSPOSE", "REVERSE_V2", "PAD"),
        "concat": ("CONCATENATION",),
        "stack": ("PACK",),
        "move": (
            *("SLICE", "STRIDED_SLICE", "SPLIT_V", "UNPACK", "GATHER", "GATHER_ND", "SPLIT"),
            *("PADV2", "MIRROR_PAD", "TILE", "BROADCAST_TO", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
            *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
            *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        ),
        "add": ("ADD",),
        "multiply": ("MUL",),
        "power": ("POW",),
        "relu": ("RELU", "RELU6"),
        "softmax": ("SOFTMAX",),
        "log-softmax": ("LOG_SOFTMAX",),
        "sigmoid": ("LOGISTIC",),
    }
)


class TfliteNetwork(ExportedNetwork):
    channel_axis = 3
    tape = TfliteTape

    def __init__(self, source: Source) -> None:
        self._content, self._model_name = content_of(source), source.name
        content = self._content
        with blamed(
            f"{source.name} is truncated or damaged, or is no .tflite model. Export it again"
        ):
            Interpreter(model_content=content)  # checks the whole flatbuffer
            self._model = model = schema.ModelT.InitFromPackedBuf(content)
            if getattr(model, "externalBuffers", None):
                raise CnnvizError(
                    f"{source.name} keeps weights in other files, which are not read."
                )
            for buffer in model.buffers:
                if buffer.offset > 1:  # kept after the flatbuffer
                    buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                    buffer.offset = buffer.size = 0
            graph = model.subgraphs[0]
            self._tensors = graph.tensors
            self.inputs = list(map(self._port, graph.inputs))
            self.ops = _shortened(list(map(self._op, graph.operators)))
            signed = [s.outputs for s in model.signatureDefs or () if s.subgraphIndex == 0]
            names = {output.tensorIndex: output.name.decode() for output in (signed or [()])[0]}
            self.outputs = {names.get(n) or self._name(n): str(n) for n in graph.outputs}
            for op in self.ops:
                if op.type == OPERATION:
                    self.detector = read_detection(model, op.body)
                    self.outputs = dict(zip(OUTPUTS, op.inputs, strict=False))

    def build(
        self, ops: Sequence[Op], given: Arrays, wanted: Sequence[str], fixed: Arrays, smooth: bool
    ) -> bytes:
        part = Part(self._model, fixed, smooth)
        inputs = [part.given(int(name), like) for name, like in given.items()]
        if any(op.type == "VAR_HANDLE" for op in ops):  # weights that are variables are set first
            ops = [*(op for op in self.ops if op.type == "CALL_ONCE"), *ops]
        for op in ops:
            part.add(op.body, op.type)
        return part.packed(inputs, [part.real(int(name)) for name in wanted])

    def window(self, op: Op, shapes: tuple[Sequence[int], Sequence[int]]) -> Window:
        options = op.body.builtinOptions
        kernel = (
            (options.filterHeight, options.filterWidth)
            if op.kind == "pooling"
            else self._tensors[op.body.inputs[1]].shape[1:3].tolist()
        )
        return Window(
            shapes,
            self.channel_axis,
            kernel,
            (options.strideH, options.strideW),
            [getattr(options, f"dilation{side}Factor", 1) for side in "HW"],
            transposed=op.type == "TRANSPOSE_CONV",
        )

    def metadata(self) -> Metadata:
        entries = self._model.metadata or ()
        buffers = [
            self._model.buffers[x.buffer].data for x in entries if x.name == b"TFLITE_METADATA"
        ]
        flatbuffer = bytes(buffers[0]) if buffers and buffers[0] is not None else None
        with blamed(f"The metadata in {self._model_name} is damaged. Export it again"):
            return read_metadata(self._content, flatbuffer, self.inputs[0].dtype == "uint8")

    def unbatch(self, batch: int) -> None:
        reshapes = [op for op in self.ops if op.type == "RESHAPE" and len(op.inputs) > 1]
        for tensor in {self._tensors[int(op.inputs[1])] for op in reshapes}:
            shape = values_of(self._model, tensor)
            if shape is not None and shape.size and shape[0] > 0 and shape[0] % batch == 0:
                tensor.buffer = len(self._model.buffers)
                self._model.buffers.append(schema.BufferT())
                changed = np.array([shape[0] // batch, *shape[1:]], shape.dtype)
                self._model.buffers[-1].data = changed.view(np.uint8)

    def _op(self, operator: Any) -> Op:
        name = operation_name(self._model.operatorCodes[operator.opcodeIndex])
        given, made = indices(operator)
        inputs, outputs = (tuple(str(n) for n in some if n >= 0) for some in (given, made))
        inputs = inputs[::-1] if name == "SPLIT" else inputs  # its axis comes first
        label = self._name(made[0]) if made else name
        return Op(label, name, KINDS.get(name, "other"), inputs, outputs, operator)

    def _name(self, index: int) -> str:
        """Returns a tensor's name. A fused operation lists several, the last step's first."""
        return (self._tensors[index].name or b"").decode().partition(";")[0] or f"tensor_{index}"

    def _port(self, index: int) -> Port:
        tensor = self._tensors[index]
        sides = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        shape = tuple(int(side) if side > 0 else None for side in sides)
        port = Port(str(index), shape, DTYPES.get(tensor.type, "object"))
        if not is_quantised(tensor):
            return port
        levels = tensor.quantization
        return port._replace(scale=float(levels.scale[0]), zero=int(levels.zeroPoint[0]))


def _shortened(ops: Sequence[Op]) -> list[Op]:
    """Shortens `model/conv/Relu` to `model/conv`, where no other operation has that scope."""
    scopes = [op.name.rpartition("/")[0] for op in ops]
    count = Counter(scopes)
    return [
        replace(op, name=scope) if scope and count[scope] == 1 else op
        for op, scope in zip(ops, scopes, strict=True)
    ]
