"""Writes what ONNX's node tests leave out, judged by ONNX Runtime: `runtime_cases.py FOLDER`.

That is its own operators, the meanings of older opsets, and graphs that are called at several sizes.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from cases import Tensors, write_case

RANDOM = np.random.default_rng(0)
# The values of the sizes `b` and `n` in each call.
SIZES = [(2, 5), (1, 1), (3, 12)]
HEADER = '<ir_version: 10, opset_import: ["": {}, "com.microsoft": 1, "local": 1]> main '


def f(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, dtype=np.float32)


def ints(dtype: type, below: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(0, below, shape).astype(dtype)


def scale(*shape: int) -> np.ndarray:
    return np.asarray(RANDOM.uniform(0.01, 0.1, shape), np.float32)


def judged(folder: Path, model: Path, calls: list[Tensors], **settings: object) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Its products of 8-bit integers saturate on AVX2 unless it is told otherwise.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # Its rewriting of `DequantizeLinear` rounds activations, and fails on a weight that two nodes share.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(model, options)
    names = [own.name for own in session.get_outputs()]
    results = [(call, dict(zip(names, session.run(names, call), strict=True))) for call in calls]
    defaults = {"model": str(model), "group": "ONNX Runtime", "rtol": 1e-4, "atol": 1e-6, "of_greatest": 1e-4}
    write_case(folder, results, **defaults | settings)


def declared(name: str, examples: list[np.ndarray]) -> onnx.ValueInfoProto:
    """An axis that differs between the calls has a name, which axes with the same sizes share."""
    axes = zip(*(own.shape for own in examples), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else "s" + "_".join(map(str, sizes)) for sizes in axes]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(examples[0].dtype), shape)


def quantized_cases(case: Callable[..., None]) -> None:
    """Weights that are large enough to be packed as bytes, or stored in blocks."""
    u8, i8 = np.uint8, np.int8

    def rows(b: int, n: int) -> Tensors:
        return {"x": f(b, n, 72), "ids": ints(np.int64, 72, b, n)}

    def image(b: int, n: int) -> Tensors:
        return {"x": ints(u8, 256, b, 8, n + 2, 7)}

    case(
        "four-bits-in-blocks",
        """y1 = ms.MatMulNBits<K = 72, N = 20, bits = 4, block_size = 32>(x, w, s)
        y2 = ms.MatMulNBits<K = 72, N = 20, bits = 4, block_size = 64>(x, w64, s64, z64, "", v)
        y3 = ms.MatMulNBits<K = 72, N = 20, bits = 8, block_size = 32>(x, w8, s, z8)  y4 = Identity(ids)""",
        rows,
        **{"w": ints(u8, 256, 20, 3, 16), "s": scale(60), "w8": ints(u8, 256, 20, 3, 32), "z8": ints(u8, 256, 60)},
        **{"w64": ints(u8, 256, 20, 2, 32), "s64": scale(40), "z64": ints(u8, 256, 20), "v": f(20)},
    )
    case(
        "dequantized-products",
        """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  a = DequantizeLinear<axis = 1>(w, ws, wz)
        y1 = MatMul(d, a)  y2 = MatMul(x, a)  b = DequantizeLinear<axis = 0, block_size = 32>(w, bs, bz)
        y3 = MatMul(d, b)  c = DequantizeLinear(square, s, z)  y4 = Gather(c, ids)  flat = Flatten<axis = 2>(x)
        y5 = Gemm<transB = 1, alpha = 0.5>(flat, c)  e = DequantizeLinear<axis = 0>(w, rs)  y6 = MatMul(x, e)""",
        rows,
        21,
        **{"s": np.float32(0.03125), "z": u8(120), "w": ints(i8, 256, 72, 20), "ws": scale(20)},
        **{"wz": ints(i8, 256, 20), "bs": scale(3, 20), "bz": ints(i8, 256, 3, 20), "rs": scale(72)},
        square=ints(u8, 256, 72, 72),
    )
    case(
        "integer-convolutions",
        """y1 = ConvInteger<pads = [1, 0, 2, 1], strides = [1, 2]>(x, w, z, z)
        y2 = ConvInteger<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w, z)
        y3 = ConvInteger<pads = [1, 1, 1, 1]>(x, w)  y4 = ConvInteger<group = 8, pads = [1, 1, 1, 1]>(x, each, z, z)
        d = DequantizeLinear(x, s, z)  k = DequantizeLinear<axis = 0>(w, ws, wz)
        y5 = Conv<pads = [1, 1, 1, 1]>(d, k, v)  r = Relu(d)  y6 = Conv(r, k, v)""",
        image,
        **{"w": ints(u8, 256, 18, 8, 3, 3), "each": ints(u8, 256, 8, 1, 3, 3), "s": scale(), "z": u8(101)},
        **{"ws": scale(18), "wz": ints(u8, 256, 18), "v": f(18)},
    )


def cases(root: Path) -> None:
    def case(name: str, body: str, inputs: Callable[[int, int], Tensors], opset: int = 18, **weights: object) -> None:
        """Its outputs are the values that start with `y`. What follows a blank line in `body` is functions."""
        nodes, _, functions = body.replace("ms.", "com.microsoft.").partition("\n\n")
        model = onnx.parser.parse_model(f"{HEADER.format(opset)} () => () {{ {nodes} }} {functions}")
        calls = [{key: np.asarray(own) for key, own in inputs(b, n).items()} for b, n in SIZES]
        model.graph.input.extend(declared(key, [call[key] for call in calls]) for key in calls[0])
        results = [own for node in model.graph.node for own in node.output if own.startswith("y")]
        model.graph.output.extend(onnx.ValueInfoProto(name=own) for own in results)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), key) for key, w in weights.items())
        (root / name).mkdir(parents=True, exist_ok=True)
        onnx.save(model, root / name / "model.onnx")
        judged(root / name, root / name / "model.onnx", list(calls))

    def rows(b: int, n: int) -> Tensors:
        return {"x": f(b, n, 16)}

    def image(b: int, n: int) -> Tensors:
        return {"x": f(b, 4, n + 4, 2 * n + 5)}

    def lengths(b: int, n: int) -> np.ndarray:
        return (n - np.arange(b) % n).astype(np.int32)

    def mask(b: int, n: int) -> np.ndarray:
        return (np.arange(n) < lengths(b, n)[:, None]).astype(np.int32)

    u8, i8 = np.uint8, np.int8
    gelus = "y1 = ms.Gelu(x) y2 = ms.BiasGelu(x, w) y3 = ms.FastGelu(x, w) y4 = ms.QuickGelu(x)"
    case("gelus", gelus, rows, w=f(16))
    norms = """s = Sin(x)  y1, , , y2 = ms.SkipLayerNormalization<epsilon = 1e-5>(x, s, w, v, v)
        y3, , , y4 = ms.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, s, w, v)
        y5 = SimplifiedLayerNormalization<axis = -1, epsilon = 1e-5>(x, w)"""
    case("norms", norms.replace(" ,", ' "",'), rows, w=f(16), v=f(16))
    case(
        "embed",
        "y, y2 = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, w, v, mask)",
        lambda b, n: {"ids": ints(np.int32, 30, b, n), "kinds": ints(np.int32, 2, b, n), "mask": mask(b, n)},
        **{"words": f(30, 16), "places": f(20, 16), "segments": f(2, 16), "w": f(16), "v": f(16)},
    )
    case(
        "attention",
        """y1 = ms.Attention<num_heads = 2>(x, w, v, mask)  y2 = ms.Attention<num_heads = 4>(x, w, v, lengths)
        y3, y4 = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, v, "", past)""",
        lambda b, n: {**rows(b, n), "mask": mask(b, n), "lengths": lengths(b, n), "past": f(2, b, 2, n + 1, 8)},
        w=f(16, 48) / 4,
        v=f(48),
    )
    case(
        "multi-head",
        """y1 = ms.MultiHeadAttention<num_heads = 2>(x, k, k, v, mask)
        y2, y3, y4 = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, "", "", "", past, past)""",
        lambda b, n: {**rows(b, n), "k": f(b, n + 2, 16), "mask": mask(b, n + 2), "past": f(b, 2, n + 1, 8)},
        v=f(48),
    )
    tables = {"cos": np.cos(angles := f(40, 8)), "sin": np.sin(angles)}
    for name, options in [("plain", ""), ("rotary", "do_rotary = 1,"), ("window", "local_window_size = 3,")]:
        heads = f"{options} softcap = {5.0 * (name == 'window')}, num_heads = 4, kv_num_heads = 2"
        node = f"y, y2, y3 = ms.GroupQueryAttention<{heads}>(q, k, v, keys, values, last, total, cos, sin)"

        def grouped(b: int, new: int, old: int) -> Tensors:
            own = {"q": f(b, new, 64), "k": f(b, new, 32), "v": f(b, new, 32)}
            own |= {"keys": f(b, 2, old, 16), "values": f(b, 2, old, 16)}
            return own | {"last": np.full(b, old + new - 1, np.int32), "total": np.array(old + new, np.int32)}

        case(f"grouped-{name}-prompt", node, lambda b, n: grouped(b, n + 1, 0), **tables)
        case(f"grouped-{name}-step", node, lambda b, n: grouped(b, 1, n), **tables)
    case(
        "rotary",
        "y1 = ms.RotaryEmbedding(x, at, cos, sin)  y2 = ms.RotaryEmbedding<interleaved = 1>(x, at, cos, sin)",
        lambda b, n: {"x": f(b, n, 32), "at": ints(np.int64, 40, b, n)},
        **tables,
    )
    case("fused-product", "y = ms.FusedMatMul<alpha = 0.5, transB = 1>(x, x)", rows)

    weight = {"w": ints(u8, 256, 16, 8), "ws": scale(8), "wz": ints(u8, 256, 8), "v": f(8)}
    case(
        "dynamic-int8",
        """q, qs, qz = DynamicQuantizeLinear(x)  y1 = MatMulInteger(q, w, qz, wz)
        y2 = ms.MatMulIntegerToFloat(q, w, qs, ws, qz, wz, v)  y3 = ms.DynamicQuantizeMatMul(x, w, ws, wz, v)""",
        rows,
        **weight,
    )
    case(
        "static-int8",
        """y1 = QLinearConv<pads = [1, 0, 1, 2]>(x, s, z, w, ws, wz, big, z, v)
        y2 = ms.QLinearAdd(x, s, z, x, big, z, big, z)  y3 = ms.QLinearSigmoid(x, s, z, s, z)
        y4 = ms.QLinearConcat<axis = 1>(big, z, x, s, z, x, big, z)
        y5 = ms.QLinearAveragePool<kernel_shape = [3, 1]>(x, s, z, big, z)
        y6 = ms.QLinearSoftmax<opset = 13>(x, s, z, s, z)""",
        lambda b, n: {"x": ints(u8, 256, b, 4, n + 2, 6)},
        **{"s": scale(), "z": u8(120), "big": np.float32(0.731), "v": ints(np.int32, 999, 3)},
        **{"w": ints(i8, 256, 3, 4, 3, 3), "ws": scale(3), "wz": np.zeros(3, i8)},
    )
    case(
        "int8-attention",
        "y = ms.QAttention<num_heads = 2>(x, w, v, s, s, mask, z, z)",
        lambda b, n: {"x": ints(u8, 256, b, n, 16), "mask": mask(b, n)},
        **{"w": ints(u8, 256, 16, 48), "v": f(48), "s": np.float32(0.01), "z": u8(128)},
    )
    case(
        "four-bits",
        """y1 = ms.MatMulNBits<K = 48, N = 6, bits = 4, block_size = 16>(x, w, s)
        y2 = ms.MatMulNBits<K = 48, N = 6, bits = 4, block_size = 16>(x, w, s, z)""",
        lambda b, n: {"x": f(b, n, 48)},
        **{"w": ints(u8, 256, 6, 3, 8), "s": scale(18), "z": ints(u8, 256, 12)},
    )
    quantized_cases(case)

    older = """y1 = Softmax(x)  y2 = Clip<min = -0.5>(x)
        y3 = Slice<starts = [1, -3], ends = [99, -1], axes = [1, 3]>(x)
        y4 = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect">(x)  y5, y6 = Split<axis = 1, split = [1, 3]>(x)
        y7 = ReduceSum<axes = [2]>(x)  y8 = Unsqueeze<axes = [0, 3]>(x)  y9, y10 = TopK<k = 2>(x)"""
    case("opset-7", f'{older} y11 = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 3.0]>(x)', image, 7)
    case("opset-10", "y1 = Resize(x, s)  y2 = LogSoftmax<axis = 2>(x)", image, 10, s=np.float32([1, 1, 2, 0.5]))
    nearest = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
    case(
        "inexact-scales",
        f"""y1 = Resize<{nearest}>(x, "", s)  y2 = Resize<mode = "linear">(x, "", s)
        shape = Shape(x)  sizes = Cast<to = 1>(shape)  k = Div(wanted, sizes)  y3 = Resize<{nearest}>(x, "", k)""",
        lambda b, n: {"x": f(1, 1, 10 * b, 5 * n)},
        **{"s": np.float32([1, 1, 0.7, 0.8]), "wanted": np.float32([1, 1, 20, 32])},
    )
    case(
        "fused",
        """y1 = ms.FusedConv<activation = "Clip", activation_params = [0.0, 6.0], pads = [1, 1, 1, 1]>(x, w, v, x)
        pooled = GlobalMaxPool(x)  flat = Flatten(pooled)
        y2 = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.1>(flat, m, v)""",
        image,
        **{"w": f(4, 4, 3, 3), "v": f(4), "m": f(4, 4)},
    )
    case(
        "same-padding",
        """y1 = Conv<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, w)  y2 = Conv<auto_pad = "SAME_LOWER">(x, w)
        y3 = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2, 3], strides = [2, 2]>(x)
        y4 = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)
        y5 = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, w)""",
        image,
        w=f(4, 4, 2, 4),
    )
    numbers = {"zero": np.int64([0]), "one": np.int64([1]), "two": np.int64([2]), "rest": np.int64([-1])}
    case(
        "size-arithmetic",
        """s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)  count = Mul(b, n)  half = Div(n, two)
        flat = Concat<axis = 0>(count, rest)  y1 = Reshape(x, flat)  y2 = Slice(x, half, n, one)
        back = Neg(n)  y3 = Slice(x, rest, back, one, rest)  y4 = Cast<to = 1>(count)  y5 = ConstantOfShape(half)""",
        rows,
        **numbers,
    )
    case(
        "open-ends",
        """n = Shape<start = 1, end = 2>(x)  ends = Concat<axis = 0>(n, least)  y1 = Slice(x, starts, ends, axes, steps)
        y2 = Slice(x, rest, greatest, one, rest)""",
        rows,
        **{"least": np.int64([-(2**63)]), "greatest": np.int64([2**63 - 1]), "starts": np.int64([0, -1])},
        **{"axes": np.int64([1, 2]), "steps": np.int64([1, -1]), "one": numbers["one"], "rest": numbers["rest"]},
    )
    case(
        "untaken-branch",
        """s = Shape(x)  n = Gather(s, one)  odd = Mod(n, two)  is_odd = Cast<to = 9>(odd)
        y = If(is_odd) <then_branch = a() => (r) { r = Identity(x) },
            else_branch = b() => (r) { r, other = Split<axis = 1>(x) }>""",
        rows,
        13,
        one=numbers["one"],
        two=numbers["two"],
    )
    case(
        "sizes-from-data",
        """p = Relu(x)  y1 = NonZero(p)  t = Transpose(y1)  y2 = GatherND(x, t)  s = Shape(y2)  y3 = Tile(two, s)""",
        rows,
        two=numbers["two"],
    )
    case(
        "branches",
        """s = Shape<start = 1, end = 2>(x)  is_long = Greater(s, two)  total = ReduceSum(x)  low = Less(total, nil)
        y1 = If(is_long) <then_branch = a() => (r) { r = Slice(x, one, rest, one) },
            else_branch = b() => (r) { r = Neg(x) }>
        y2 = If(low) <then_branch = a() => (r) { r = Concat<axis = 1>(x, x) },
            else_branch = b() => (r) { r = Abs(x) }>""",
        rows,
        **{name: numbers[name] for name in ["one", "two", "rest"]},
        nil=np.float32(0),
    )
    case(
        "loops",
        """y1, y2 = Loop(count, yes, x) <body = a(int64 i, bool c, float[?, ?, ?] s) => (bool d, t, u) {
            t = Mul(s, half)  u = ReduceMax<keepdims = 0>(t)  d = Greater(u, half) }>
        start = ReduceSum<keepdims = 0>(x, one)
        y3, y4 = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = b(float[?, ?] s, float[?, ?] item) => (t, u) { t = Add(s, item)  u = Tanh(t) }>""",
        lambda b, n: {"x": f(b, n, 16) * 50, "count": np.array(n + 1)},
        **{"yes": True, "half": np.float32(0.5), "one": numbers["one"]},
    )
    case(
        "recurrent",
        """y1, y2, y3 = LSTM<hidden_size = 3, direction = "bidirectional">(x, w4, r4, v4, lengths)
        y4, y5 = GRU<hidden_size = 3, direction = "reverse", linear_before_reset = 1>(x, w3, r3, "", lengths, h)""",
        lambda b, n: {"x": f(n, b, 4), "lengths": lengths(b, n) * (np.arange(b) != 2), "h": f(1, b, 3)},
        **{"w4": f(2, 12, 4), "r4": f(2, 12, 3), "v4": f(2, 24), "w3": f(1, 9, 4), "r3": f(1, 9, 3)},
    )
    case(
        "functions",
        """y1 = local.Leaky<slope = 0.5>(x)  y2 = local.Twice(x)

        <domain: "local", opset_import: ["": 18]> Leaky <slope> (a) => (r) { r = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "local", opset_import: ["local": 1]> Twice (a) => (r) { s = local.Leaky(a)  r = local.Leaky(s) }""",
        rows,
    )


if __name__ == "__main__":
    cases(Path(sys.argv[1]))
