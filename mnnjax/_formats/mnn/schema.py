"""The tables of MNN 3.6 that a graph may hold, and the record that one is parsed into.

A field is `name:type=default`, in the order of its slot. A type is a `struct` code, `s` for a string, or a
table; `[` makes a list of it. Without one, it is an int32. An "Unread" table has no known field.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax._formats.checked_file import Source, Tensor

NCHW, NHWC, NC4HW4 = 0, 1, 2  # the last has the axes of NCHW
LONGEST_LIST = 1 << 20  # of tables, characters or numbers; arrays of weights have no limit

BLOB_TYPES: dict[int, tuple[str, Any]] = {  # for each data type, the field that has the data, and its dtype
    1: ("float32s", "<f4"),
    3: ("int32s", "<i4"),
    4: ("uint8s", "u1"),
    6: ("int8s", "i1"),
    9: ("int64s", "<i8"),
    14: ("uint8s", jnp.bfloat16),
    19: ("uint8s", "<f2"),
}
WEIGHT_FIELDS = {  # by table, in the order of the file, and in which the operator's function takes them
    "Convolution2D": ("weight", "bias"),
    "LayerNorm": ("gamma", "beta"),
    "PRelu": ("slope",),
    "Scale": ("scaleData", "biasData"),
}

_PARAMETERS = {  # an operator's, by their number in its union
    2: ("ArgMax", "outMaxVal topK axis softmaxThreshold"),
    4: ("Axis", "axis"),
    6: ("BinaryOp", "opType T=1 activationType"),
    7: (
        "Blob",
        "dims:[i dataFormat:b dataType=1 uint8s:[B int8s:[b int32s:[i int64s:[q float32s:[f strings:[s "
        "external:[q",
    ),
    8: ("CastParam", "srcT dstT"),
    9: (
        "Convolution2D",
        "common:Convolution2DCommon weight:[f bias:[f quanParameter:IDSTQuan "
        "symmetricQuan:QuantizedFloatParam sparseParameter:SparseCommon external:[q",
    ),
    14: ("Eltwise", "type:b coeff:[f"),
    15: ("ExpandDims", "T Tdim axis"),
    16: ("Fill", ""),
    17: ("Flatten", "axis endAxis"),
    18: ("Gather", "Tindices Tparams validateIndices:? axis"),
    19: ("GatherV2", "Taxis Tindices Tparams"),
    21: ("Input", "dims:[i dtype=1 dformat:b=2"),
    22: (
        "Interp",
        "widthScale:f heightScale:f outputWidth outputHeight resizeType alignCorners:? halfPixelCenters:? "
        "widthOffset:f heightOffset:f cubicCoeffA:f=-0.75 ctm:b depthScale:f outputDepth depthOffset:f",
    ),
    24: (
        "LSTM",
        "outputCount weightSize clippingThreshold:f weightI:Blob weightH:Blob bias:Blob weightIQ:Blob "
        "weightIA:Blob quantScale:f",
    ),
    25: ("MatMul", "T transposeA:? transposeB:? weight:[f bias:[f"),
    28: ("PackParam", "dataType axis"),
    29: ("Permute", "dims:[i"),
    31: (
        "Pool",
        "padX padY isGlobal:? kernelX kernelY strideX strideY type:b padType:b dataType=1 ceilModel:?=1 "
        "pads:[i countType:b",
    ),
    32: ("PRelu", "slopeCount slope:[f"),
    47: ("Range", "Tidx"),
    48: ("Rank", ""),
    50: ("ReductionParam", "operation:b dim:[i coeff:f keepDims:? dType=1"),
    51: ("Relu", "slope:f"),
    52: ("Relu6", "minValue:f maxValue:f=6"),
    55: ("Reshape", "dims:[i dimType:b"),
    58: ("Scale", "channels scaleData:[f biasData:[f external:[q"),
    59: ("Selu", "scale:f alpha:f"),
    60: ("Size", "outputDataType"),
    61: ("Slice", "axis slicePoints:[i sourceType:b"),
    62: ("SliceTf", "T"),
    64: ("SqueezeParam", "squeezeDims:[i"),
    65: ("StridedSliceParam", "Index T beginMask endMask ellipsisMask newAxisMask shrinkAxisMask fromType"),
    66: ("TensorConvertInfo", "source:b dest:b"),
    68: ("TopKV2", "T=1 sorted:? largest:?=1"),
    69: ("Transpose", "Tperm"),
    70: ("UnaryOp", "opType T tableInt8:[b"),
    73: ("BatchMatMulParam", "adjX:? adjY:?"),
    74: (
        "QuantizedFloatParam",
        "weight:[b bias:[i scale:[f tensorScale:[f method:b nbits=8 zeroPoint:b outputZeroPoint:b "
        "clampMin:b=-128 clampMax:b=127 winogradAttr:[i outputDataType=6 floatzeros:[f",
    ),
    75: ("DepthSpaceParam", "blockSize mode:b"),
    76: (
        "EltwiseInt8",
        "type:b inputQuan0:QuantizedFloatParam inputQuan1:QuantizedFloatParam outputQuan:QuantizedFloatParam",
    ),
    79: ("Pool3D", "strides:[i kernels:[i pads:[i type:b padType:b isGlobal:?"),
    81: ("ELU", "alpha:f"),
    83: ("OneHotParam", "dType=1 axis=-1"),
    84: ("PadParam", "mode:b"),
    85: (
        "WhileParam",
        "cond_graph:s body_graph:s aliases_inputs:[StringVec aliases_outputs:[s aliases_updates:[StringVec",
    ),
    86: ("IfParam", "then_graph:s else_graph:s aliases_inputs:[StringVec aliases_outputs:[StringVec"),
    88: ("LayerNorm", "axis:[i epsilon:f gamma:[f beta:[f group=1 external:[q useRMSNorm:?"),
    91: ("GridSample", "mode:b paddingMode:b alignCorners:? backward:?"),
    94: ("CumSum", "exclusive:? reverse:?"),
    101: ("ShapeParam", "hasStart:? start hasEnd:? end"),
    103: ("FusedLinearParam", "convs:[Convolution2D"),
}
PARAMETER_TABLES = {number: name for number, (name, _) in _PARAMETERS.items()}
_TABLES = dict(_PARAMETERS.values()) | {
    "Net": (
        "bizCode:s extraTensorDescribe:[TensorDescribe extraInfo:ExtraInfo oplists:[Op outputName:[s "
        "preferForwardType:b sourceType:b tensorName:[s tensorNumber usage:b subgraphs:[SubGraph mnn_uuid:s"
    ),
    "Op": (
        "inputIndexes:[i main_type:B main:Parameter name:s outputIndexes:[i type defaultDimentionFormat:b=1 "
        "externalPath:s"
    ),
    "SubGraph": "name:s inputs:[i outputs:[i tensors:[s nodes:[Op extraTensorDescribe:[TensorDescribe",
    "StringVec": "data:[s",
    "ExtraInfo": "buffer:[b name:s version:s",
    "TensorDescribe": "blob:Blob index name:s regions:[Unread quantInfo:TensorQuantInfo",
    "TensorQuantInfo": "scale:f zero:f min:f=-128 max:f=127 type",
    "Convolution2DCommon": (
        "padX padY kernelX=1 kernelY=1 strideX=1 strideY=1 dilateX=1 dilateY=1 padMode:b group=1 outputCount "
        "inputCount relu:? relu6:? pads:[i outPads:[i hasOutputShape:?"
    ),
    "IDSTQuan": (
        "buffer:[B alpha:[f type useInt32:? quantScale:f scaleIn:f scaleOut:f aMaxOrBits aMin readType "
        "has_scaleInt:? shapeInt32:? weightSize:I index:[I alphaFp16:[e scaleStorage:b"
    ),
    "SparseCommon": "method:b args:[Attribute",
    "Attribute": "s:s i b:? key:s type f:f",
    "Unread": "",
}

_OPERATOR_RUNS = {  # by the number of the first
    0: """AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat
    Const Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution
    DeconvolutionDepthwise Dequantize DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten
    Im2Col Gather GatherV2 Im2Seq InnerProduct Input Interp Log LRN LSTM MatMul MoE NonMaxSuppression
    NonMaxSuppressionV2 Normalize Pack Padding Permute Pooling Power PReLU PriorBox Proposal
    QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedDepthwiseConv2D QuantizedLogistic
    RasterAndInterpolate QuantizedMaxPool Texture RasterDiff QuantizedReshape QuantizedSoftmax
    QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6 RequantizationRange Requantize
    Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid Size Slice SliceTf Softmax SpaceToBatchND
    SpatialProduct Col2Im Segment Squeeze StridedSlice CastLike StringSplit StringToNumber TanH
    TfQuantizedConv2D Threshold Tile TopKV2 Transpose UnaryOp Unpack Where Moments RNNSequenceGRU
    BatchMatMul Unsqueeze CosineSimilarity DepthToSpace SpaceToDepth ReverseSequence Pooling3D Convolution3D
    MatrixBandPart GatherND DetectionPostProcess UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D
    Interp3D""",
    128: """Raster ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead
    TensorArrayWrite TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat LSTMBlockCell
    Reverse ROIAlign RandomNormal TensorArrayInsert TensorArrayErase EyeLike CumSum Det CumProd
    ScatterElements GatherElements Svd Histogram DynamicQuant Stft""",
    256: "Plugin Select ZerosLike Broastcast SetDiff1D ReluGrad Identity",
    266: "TrainableParam BatchNorm ConvTranspose3D",
    299: "Attention FmhaV2 Fmhca SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE FusedLinear",
    512: "Extra ConvInt8 Int8ToFloat DepthwiseConvInt8",
    517: "FloatToInt8 EltwiseInt8",
    600: "While If",
    603: "LayerNorm GridSample",
}
OPERATORS = {at: name for first, run in _OPERATOR_RUNS.items() for at, name in enumerate(run.split(), first)}
_OPERATOR_NUMBERS = {name: number for number, name in OPERATORS.items()}
_TABLE_NUMBERS = {name: number for number, name in PARAMETER_TABLES.items()}


class Field(NamedTuple):
    slot: int
    type: str
    is_list: bool
    default: Any

    @property
    def is_numeric(self) -> bool:
        return len(self.type) == 1 and self.type != "s"


@functools.cache
def fields_of(kind: str) -> dict[str, Field]:
    fields = {}
    for slot, text in enumerate(_TABLES[kind].split()):
        (name, _, code), default = text.partition("=")[0].partition(":"), text.partition("=")[2]
        field = Field(slot, code.lstrip("[") or "i", code.startswith("["), None)
        if field.is_numeric and not field.is_list:
            field = field._replace(default=np.array(float(default or 0)).astype(field.type).item())
        fields[name] = field
    return fields


class Record(dict[str, Any]):
    """The fields that a table has, by name. An absent one reads as its default, or None.

    A list of numbers is a `Tensor`, and a string is bytes. `kind` is the table's name in the schema.
    """

    source: Source
    label = ""  # Errors call the record by this.
    has_newer_fields = False  # It is true if the table has fields that this schema lacks.

    def __init__(self, kind: str, /, **fields: Any) -> None:
        super().__init__(fields)
        self.kind = kind

    def __missing__(self, name: str) -> Any:
        return fields_of(self.kind)[name].default

    def replace(self, **fields: Any) -> "Record":
        """Returns a copy with other fields. None removes a field."""
        kept = {name: value for name, value in (self | fields).items() if value is not None}
        copy = Record(self.kind, **kept)
        vars(copy).update(vars(self))
        return copy

    def is_understood(self) -> bool:
        """Whether the schema has all its fields, and those of the records inside it."""
        values = (item for value in self.values() for item in (value if isinstance(value, list) else [value]))
        return not self.has_newer_fields and all(v.is_understood() for v in values if isinstance(v, Record))

    def damaged(self, fault: str) -> ValueError:
        return self.source.damaged(f"{self.label} {fault}")

    def part(self, name: str) -> "Record":
        """Returns a record that must be there."""
        if name not in self:
            raise self.damaged("lacks its parameters")
        return self[name]

    def array(self, name: str) -> Tensor:
        """Returns a list of numbers, unread. An absent one is empty."""
        return self[name] or self.source.tensor(0, (0,), fields_of(self.kind)[name].type, self.label)

    def numbers(self, name: str) -> list[Any]:
        if (size := self.array(name).size) > LONGEST_LIST:
            raise self.damaged(f"lists {size} items; the limit is {LONGEST_LIST}")
        return self[name].read().tolist() if size else []

    def text(self, name: str) -> str:
        return (self[name] or b"").decode(errors="replace")

    def texts(self, name: str) -> list[str]:
        return [text.decode(errors="replace") for text in self[name] or ()]


def operator_type(op: Record) -> str:
    return OPERATORS.get(op["type"], f"operator {op['type']}")


def new_operator(kind: str, name: str, inputs: list[int], outputs: list[int], parameter: Record) -> Record:
    op = Record(
        "Op", type=_OPERATOR_NUMBERS[kind], name=name.encode(), inputIndexes=inputs, outputIndexes=outputs
    )
    return op.replace(main_type=_TABLE_NUMBERS[parameter.kind], main=parameter)


def vector_name(operator_name: str, field: str) -> str:
    return f"{operator_name}.{field.removesuffix('Data')}"
