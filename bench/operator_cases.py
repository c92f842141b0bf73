"""Models of one operator each, at the sizes that the operator has in real networks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from bench.inputs import Feed

# The values of the symbolic sizes: a batch, a sequence, an image and a table's rows.
SIZES = {
    "small": {"b": 1, "s": 128, "h": 56, "w": 56, "n": 1000},
    "large": {"b": 4, "s": 384, "h": 96, "w": 128, "n": 10000},
}
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
OPSETS = {"": 23, MICROSOFT: 1, ML: 3}


@dataclass(frozen=True)
class Input:
    """An input whose elements are uniform from `low` to `high`."""

    shape: tuple[int | str, ...]
    dtype: str = "f4"
    low: float = -1
    high: float = 1

    def at(self, sizes: dict[str, int], seed: int) -> NDArray[Any]:
        shape = [sizes[size] if isinstance(size, str) else size for size in self.shape]
        values = np.random.default_rng(seed).uniform(self.low, self.high, shape)
        return np.asarray(values > 0 if self.dtype == "?" else values, self.dtype)


@dataclass(frozen=True)
class Case:
    operator: str
    # Inputs, constants, and `None` for those that are left out.
    operands: tuple[Any, ...]
    variant: str = ""
    outputs: int = 1
    domain: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.operator} {self.variant}".strip()

    def inputs(self) -> dict[str, Input]:
        return {f"x{n}": it for n, it in enumerate(self.operands) if isinstance(it, Input)}

    def feed(self, size: str) -> Feed:
        named = self.inputs().items()
        return {name: it.at(SIZES[size], seed) for seed, (name, it) in enumerate(named)}

    def model(self) -> onnx.ModelProto:
        names = ["" if it is None else f"x{n}" for n, it in enumerate(self.operands)]
        constants = [
            numpy_helper.from_array(np.asarray(np.float32(it) if type(it) is float else it), name)
            for name, it in zip(names, self.operands)
            if name and not isinstance(it, Input)
        ]
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(it.dtype)), it.shape
            )
            for name, it in self.inputs().items()
        ]
        results = [f"y{n}" for n in range(self.outputs)]
        node = helper.make_node(
            self.operator, names, results, domain=self.domain, **self.attributes
        )
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        # ONNX Runtime lacks the later version of RoiAlign.
        versions = OPSETS | ({"": 21} if self.operator == "RoiAlign" else {})
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        graph = helper.make_graph([node], self.title, inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def case(title: str, *operands: Any, **attributes: Any) -> Case:
    """The keywords `outputs` and `domain` are the node's, and any other is an attribute."""
    operator, _, variant = title.partition(" ")
    outputs, domain = attributes.pop("outputs", 1), attributes.pop("domain", "")
    return Case(operator, operands, variant, outputs, domain, attributes)


def floats(*shape: int | str) -> Input:
    return Input(shape)


def positive(*shape: int | str) -> Input:
    return Input(shape, low=0.1)


def indices(high: int, *shape: int | str) -> Input:
    return Input(shape, "i8", 0, high)


def codes(*shape: int | str) -> Input:
    return Input(shape, "u1", 0, 255)


def weights(*shape: int, dtype: str = "f4") -> NDArray[Any]:
    low, high = {"f4": (-0.1, 0.1), "i1": (-60, 60), "u1": (0, 255)}[dtype]
    return Input(shape, dtype, low, high).at({}, len(shape))


TOKENS, IMAGE, PHOTO = floats("b", "s", 768), floats("b", 64, "h", "w"), floats("b", 3, 256, 256)
MASK, WHOLE = Input(("b", "s", 768), "?"), Input(("b", "s", 768), "i4", 1, 1000)
HEADS, TABLE = floats("b", 12, "s", 64), floats("n", 32)
SCALE, ZERO = np.float32(0.02), np.uint8(128)


def elementwise() -> Iterator[Case]:
    unary = """Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
        HardSwish IsInf IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
        Sinh Softplus Softsign Tan Tanh ThresholdedRelu Identity Dropout"""
    yield from (case(name, TOKENS) for name in unary.split())
    yield from (case(name, Input(TOKENS.shape, low=1, high=9)) for name in ["Acosh", "Log", "Sqrt"])
    binary = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
    yield from (case(name, TOKENS, TOKENS) for name in binary.split())
    yield from (case(name, MASK, MASK) for name in ["And", "Or", "Xor"])
    whole = ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod", "Div of integers"]
    yield from (case(name, WHOLE, WHOLE) for name in whole)
    yield case("Add of a channel bias", IMAGE, weights(64, 1, 1))
    yield case("Add of three columns", floats("n", 50, 3), weights(3))
    yield case("BitShift", codes("b", "s", 768), np.uint8(2), direction="LEFT")
    yield case("BitwiseNot", WHOLE)
    yield case("Cast to f16", TOKENS, to=onnx.TensorProto.FLOAT16)
    yield case("Cast to i64", TOKENS, to=onnx.TensorProto.INT64)
    yield case("Cast from u8", codes("b", 3, 256, 256), to=onnx.TensorProto.FLOAT)
    yield case("Clip", TOKENS, 0.0, 0.5)
    yield case("Mod of floats", TOKENS, positive("b", "s", 768), fmod=1)
    yield case("Not", MASK)
    yield case("Pow", positive("b", "s", 768), TOKENS)
    yield case("Pow by 3", TOKENS, 3.0)
    yield case("Where", MASK, TOKENS, TOKENS)


def movement() -> Iterator[Case]:
    yield case("Concat of channels", IMAGE, IMAGE, axis=1)
    yield case("Concat of pairs", floats("n", 100, 1), floats("n", 100, 1), axis=2)
    yield case("DepthToSpace", IMAGE, blocksize=2)
    yield case("DepthToSpace CRD", IMAGE, blocksize=2, mode="CRD")
    yield case("Expand", floats("b", 1, "s", 64), [1, 12, 1, 1])
    yield case("Slice", TOKENS, [0], [384], [2])
    yield case("Slice with a step", TOKENS, [0], [768], [2], [2])
    yield case("Slice reversed", TOKENS, [-1], [-769], [2], [-1])
    yield case("SpaceToDepth", floats("b", 16, 128, 128), blocksize=2)
    yield case("Split", TOKENS, outputs=3, axis=2, num_outputs=3)
    yield case("Tile", TOKENS, [1, 2, 2])
    yield case("Transpose of heads", HEADS, perm=[0, 2, 1, 3])
    yield case("Transpose to NHWC", IMAGE, perm=[0, 2, 3, 1])
    yield case("Transpose of RGB to NHWC", PHOTO, perm=[0, 2, 3, 1])
    yield case("Transpose of bytes to NCHW", codes("b", 256, 256, 3), perm=[0, 3, 1, 2])
    yield case("Trilu", floats("b", 4, "s", "s"))
    for mode in ["constant", "reflect", "edge", "wrap"]:
        yield case(f"Pad {mode}", IMAGE, [0, 0, 2, 2, 0, 0, 2, 2], mode=mode)
    yield case("Gather of rows", weights(8000, 768), indices(8000, "b", "s"))
    yield case("Gather of columns", TOKENS, indices(768, 256), axis=2)
    yield case("GatherElements", TOKENS, indices(768, "b", "s", 256), axis=2)
    yield case("GatherND", weights(64, 64, 128), indices(64, "n", 2))
    yield case("OneHot", indices(100, "n"), 100, np.array([0, 1], "f4"))
    yield case("ReverseSequence", floats("s", "b", 768), Input(("b",), "i8", 50, 128))
    places = indices(1000, "n", 32)
    yield case("ScatterElements", floats(1000, 32), places, TABLE, reduction="add")
    yield case("ScatterND", floats(1000, 32), indices(1000, "n", 1), TABLE, reduction="add")
    yield case("Compress", floats("n", 128), Input(("n",), "?"), axis=0)
    yield case("NonZero", MASK)
    yield case("Unique", indices(5000, "n", 8))


def reductions() -> Iterator[Case]:
    for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():
        yield case(f"Reduce{kind}", Input(TOKENS.shape, low=0.99, high=1.01), [2])
    for kind in ["Max", "Mean", "Sum"]:
        yield case(f"Reduce{kind} of channels", IMAGE, [1])
        yield case(f"Reduce{kind} of three", floats("n", 50, 3), [2])
        yield case(f"Reduce{kind} of all", TOKENS)
    yield case("ArgMax", floats("b", 8, 32000), axis=2)
    yield case("ArgMax of channels", IMAGE, axis=1)
    yield case("ArgMin", TABLE, axis=1)
    yield case("TopK of a vocabulary", floats("b", 50000), [50], outputs=2)
    yield case("TopK of experts", floats("n", 64), [4], outputs=2)
    yield case("TopK of anchors", floats("b", 8400), [1000], outputs=2)
    yield case("CumSum", TOKENS, 2)
    yield case("CumSum down columns", TOKENS, 1)
    yield from (case(name, TOKENS) for name in ["Hardmax", "LogSoftmax", "Softmax"])
    yield case("Softmax of channels", IMAGE, axis=1)
    yield case("Softmax of two", floats("n", 20, 2))
    gain = weights(64) + 1
    yield case("BatchNormalization", IMAGE, gain, gain, gain, gain)
    yield case("GroupNormalization", IMAGE, gain, gain, num_groups=8)
    yield case("InstanceNormalization", IMAGE, gain, gain)
    yield case("LayerNormalization", TOKENS, weights(768), weights(768))
    yield case("LpNormalization", TOKENS)
    yield case("MeanVarianceNormalization", IMAGE)
    yield case("RMSNormalization", TOKENS, weights(768))
    yield case("NegativeLogLikelihoodLoss", floats("n", 100), indices(100, "n"))
    yield case("SoftmaxCrossEntropyLoss", floats("n", 100), indices(100, "n"))


def products() -> Iterator[Case]:
    yield case("MatMul", TOKENS, weights(768, 768))
    yield case("MatMul of activations", HEADS, floats("b", 12, 64, "s"))
    yield case("MatMul by a vector", floats("n", 256), floats(256, 1))
    yield case("MatMul of 3x3 matrices", floats("n", 3, 3), floats("n", 3, 3))
    for dtype in ["f8", "i4", "i8"]:
        pair = Input(("s", 256), dtype, 0, 9), Input((256, "s"), dtype, 0, 9)
        yield case(f"MatMul of {np.dtype(dtype)}", *pair)
    yield case("Gemm", floats("s", 768), weights(1000, 768), weights(1000), transB=1)
    yield case("Einsum", HEADS, HEADS, equation="bhqd,bhkd->bhqk")
    yield case("Det", floats("n", 4, 4))
    yield case("CDist", floats("s", 64), floats("n", 64), domain=MICROSOFT)
    yield case("Attention", HEADS, HEADS, HEADS)
    yield case("Attention causal", HEADS, HEADS, HEADS, is_causal=1)
    yield case("RotaryEmbedding", HEADS, weights(512, 32), weights(512, 32), indices(512, "b", "s"))
    for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        layer = weights(1, gates * 256, 128), weights(1, gates * 256, 256)
        yield case(name, floats("s", "b", 128), *layer, hidden_size=256)
    yield case("DFT", floats("b", 16000, 1))
    yield case("STFT", floats("b", 48000, 1), 160, weights(400))
    yield case("STFT of long frames", floats("b", 48000, 1), 512, weights(2048))


def images() -> Iterator[Case]:
    same = {"pads": [1] * 4}
    yield case("Conv 1x1", IMAGE, weights(128, 64, 1, 1))
    yield case("Conv 3x3", IMAGE, weights(64, 64, 3, 3), **same)
    yield case("Conv with a stride", IMAGE, weights(128, 64, 3, 3), strides=[2, 2], **same)
    yield case("Conv dilated", IMAGE, weights(64, 64, 3, 3), dilations=[2, 2], **same)
    yield case("Conv in groups", IMAGE, weights(64, 8, 3, 3), group=8, **same)
    yield case("Conv depthwise", IMAGE, weights(64, 1, 3, 3), group=64, **same)
    yield case("Conv of RGB", PHOTO, weights(32, 3, 3, 3), strides=[2, 2], **same)
    yield case("Conv to RGB", IMAGE, weights(3, 64, 3, 3), **same)
    yield case("Conv as a blur", PHOTO, weights(3, 1, 5, 5), group=3)
    yield case("Conv 1-D", floats("b", 64, "n"), weights(64, 64, 7))
    yield case("Conv 3-D", floats("b", 16, 8, "h", "w"), weights(16, 16, 3, 3, 3))
    for size in [2, 3, 4]:
        kernel = weights(64, 32, size, size)
        yield case(f"ConvTranspose {size}x{size}", IMAGE, kernel, strides=[2, 2])
    yield case(
        "DeformConv", floats("b", 32, 34, 34), weights(32, 32, 3, 3), floats("b", 18, 32, 32)
    )
    yield case("Col2Im", floats("b", 144, 2916), [56, 56], [3, 3])
    for name in ["AveragePool", "LpPool", "MaxPool"]:
        yield case(name, IMAGE, kernel_shape=[3, 3], strides=[2, 2], **same)
        yield case(f"{name} 2x2", IMAGE, kernel_shape=[2, 2], strides=[2, 2])
        yield case(f"{name} 9x9", IMAGE, kernel_shape=[9, 9], pads=[4] * 4)
    yield case("MaxPool with indices", IMAGE, outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    yield from (case(f"Global{kind}Pool", IMAGE) for kind in ["Average", "Max"])
    yield case("LRN", IMAGE, size=5)
    for mode in ["nearest", "linear", "cubic"]:
        yield case(f"Resize {mode}", IMAGE, None, np.array([1, 1, 2, 2], "f4"), mode=mode)
    shrink = np.array([1, 1, 0.4, 0.4], "f4")
    yield case("Resize with antialiasing", PHOTO, None, shrink, mode="linear", antialias=1)
    yield case("AffineGrid", floats(2, 2, 3), [2, 3, 256, 256])
    for mode in ["nearest", "linear", "cubic"]:
        yield case(f"GridSample {mode}", IMAGE, floats("b", "h", "w", 2), mode=mode)
    boxes = Input(("s", 4), low=0, high=50)
    pooled = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield case("RoiAlign", IMAGE, boxes, indices(1, "s"), **pooled)
    anchors = Input(("b", "n", 4), low=0, high=600)
    yield case("NonMaxSuppression", anchors, floats("b", 20, "n"), 100, 0.5, 0.9)


def quantised() -> Iterator[Case]:
    rows, picture, matrix = (
        codes("b", "s", 768),
        codes("b", 64, "h", "w"),
        weights(768, 768, dtype="i1"),
    )
    filters, unit = weights(64, 64, 3, 3, dtype="i1"), (SCALE, ZERO)
    yield case("QuantizeLinear", TOKENS, *unit)
    yield case("DequantizeLinear", rows, *unit)
    yield case("DynamicQuantizeLinear", TOKENS, outputs=3)
    yield case("MatMulInteger", rows, matrix, ZERO)
    yield case("MatMulInteger of activations", codes("s", 768), codes(768, "s"), ZERO, ZERO)
    yield case("ConvInteger", picture, filters, ZERO)
    yield case("QLinearMatMul", rows, *unit, matrix, SCALE, np.int8(0), *unit)
    yield case("QLinearConv", picture, *unit, filters, SCALE, np.int8(0), *unit)
    for name in ["QLinearAdd", "QLinearMul"]:
        yield case(name, rows, *unit, rows, *unit, *unit, domain=MICROSOFT)
    for name in ["QLinearSigmoid", "QLinearLeakyRelu"]:
        yield case(name, rows, *unit, *unit, domain=MICROSOFT)
    yield case("QLinearGlobalAveragePool", picture, *unit, *unit, domain=MICROSOFT)
    yield case("QLinearSoftmax", rows, *unit, *unit, domain=MICROSOFT, opset=13)
    yield case("DynamicQuantizeMatMul", TOKENS, matrix, SCALE, domain=MICROSOFT)
    blocks = weights(768, 24, 16, dtype="u1"), weights(768 * 24)
    sizes = {"K": 768, "N": 768, "bits": 4, "block_size": 32}
    yield case("MatMulNBits", TOKENS, *blocks, domain=MICROSOFT, **sizes)


def fused() -> Iterator[Case]:
    bias = weights(768)
    yield from (case(name, TOKENS, bias, domain=MICROSOFT) for name in ["BiasGelu", "FastGelu"])
    yield case("QuickGelu", TOKENS, domain=MICROSOFT)
    yield case("SkipLayerNormalization", TOKENS, TOKENS, bias, bias, domain=MICROSOFT)
    yield case("MultiHeadAttention", TOKENS, TOKENS, TOKENS, domain=MICROSOFT, num_heads=12)
    layers = weights(8, 512, 256), None, weights(8, 256, 512)
    routed = {"k": 2, "activation_type": "relu"}
    yield case("MoE", floats("s", 256), floats("s", 8), *layers, domain=MICROSOFT, **routed)


def forest(trees: int, depth: int) -> dict[str, Any]:
    """The attributes of a regressor with full trees."""
    random, nodes = np.random.default_rng(0), np.arange(2 ** (depth + 1) - 1)
    is_leaf, tree = np.tile(nodes >= len(nodes) // 2, trees), np.arange(trees).repeat(len(nodes))
    node = np.tile(nodes, trees)
    arrays = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": random.integers(0, 32, len(node)),
        "nodes_values": random.uniform(-0.5, 0.5, len(node)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": 0 * node[is_leaf],
        "target_weights": random.uniform(0, 1, is_leaf.sum()),
    }
    return {"n_targets": 1} | {name: array.tolist() for name, array in arrays.items()}


def classical() -> Iterator[Case]:
    def numbers(count: int) -> Any:
        return weights(count).tolist()

    yield case("TreeEnsembleRegressor", TABLE, domain=ML, **forest(100, 6))
    yield case("TreeEnsembleRegressor of a few rows", floats("b", 32), domain=ML, **forest(500, 8))
    yield case("LinearRegressor", TABLE, domain=ML, coefficients=numbers(32), intercepts=[0.5])
    linear = {"coefficients": numbers(320), "intercepts": numbers(10)}
    yield case(
        "LinearClassifier", TABLE, outputs=2, domain=ML, classlabels_ints=range(10), **linear
    )
    kernel = {"kernel_type": "RBF", "kernel_params": [0.1, 0.0, 3.0], "n_supports": 200}
    vectors = {"support_vectors": numbers(6400), "coefficients": numbers(200), "rho": [0.5]}
    yield case("SVMRegressor", TABLE, domain=ML, **kernel, **vectors)
    yield case("Scaler", TABLE, domain=ML, offset=numbers(32), scale=numbers(32))
    yield case("Normalizer", TABLE, domain=ML, norm="L2")
    yield case("Binarizer", TABLE, domain=ML)
    yield case("Imputer", TABLE, domain=ML, imputed_value_floats=numbers(32))
    yield case("ArrayFeatureExtractor", TABLE, [3, 1, 4, 15], domain=ML)
    yield case("OneHotEncoder", indices(50, "n"), domain=ML, cats_int64s=range(50))
    pairs = {"keys_int64s": range(0, 3000, 3), "values_int64s": range(1000)}
    yield case("LabelEncoder", indices(3000, "n", 8), domain=ML, **pairs)
    grams = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "mode": "TF"}
    pool = {"pool_int64s": [*range(1000), *range(1000)], "ngram_counts": [0, 1000]}
    yield case(
        "TfIdfVectorizer", indices(1000, "s", 200), ngram_indexes=range(1500), **grams, **pool
    )


def every_case() -> list[Case]:
    families = [elementwise, movement, reductions, products, images, quantised, fused, classical]
    return [one for family in families for one in family()]
