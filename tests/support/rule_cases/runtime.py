"""The patterns that onnxruntime gets wrong: a rule, the shape of the input `x`, and the nodes that make `y`."""


def normalization(difference="Sub(x, m)", power=2, kept=1):
    return f"""<float p = {{{power}}}, float e = {{0.25}}, int64[1] a = {{-1}}, float[3] w = {{1, 2, 3}}> {{
        m = ReduceMean(x, a)  c = {difference}  s = Pow(c, p)  v = ReduceMean<keepdims = {kept}>(s, a)
        t = Add(v, e)  r = Sqrt(t)  n = Div(c, r)  u = Mul(n, w)  y = Add(u, w) }}"""


GRID = "float s = {0.25}, int8 z = {3}"
FAULTS = [
    ("transposed_vector_product", [3, 3], "<float[3] v = {1, 2, 3}> { t = Transpose(x)  y = MatMul(t, v) }"),
    (
        "transposed_resize",
        [1, 3, 3, 2],
        """<int64[4] n = {1, 2, 4, 4}> {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  r = Resize<mode = "cubic">(t, , , n)
        y = Transpose<perm = [0, 2, 3, 1]>(r) }""",
    ),
    (
        "transposed_resize",
        [1, 3, 3, 2],
        """<int64[2] n = {6, 6}> {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  r = Resize<axes = [2, 3]>(t, , , n)
        y = Transpose<perm = [0, 2, 3, 1]>(r) }""",
    ),
    (
        "transposed_resize",
        [2, 2, 3, 4],
        """<float[4] n = {1, 1, 2, 2}> {
        t = Transpose<perm = [0, 2, 3, 1]>(x)  r = Resize<mode = "linear">(t, , n)
        y = Transpose<perm = [0, 3, 1, 2]>(r) }""",
    ),
    (
        "transposed_resize",
        [4, 4, 3, 2],
        """<int64[4] n = {4, 3, 6, 8}> {
        s = Transpose<perm = [0, 3, 1, 2]>(x)  t = Transpose<perm = [0, 3, 1, 2]>(s)
        r = Resize<mode = "linear">(t, , , n)  y = Transpose<perm = [0, 2, 3, 1]>(r) }""",
    ),
    (
        "transposed_pad",
        [2, 3],
        "<int64[2] p = {1, 0}, int64[1] a = {0}> { t = Transpose(x)  u = Pad(t, p, , a)  y = Transpose(u) }",
    ),
    (
        "gathered_range",
        ["N"],
        """<int64 one = {1}, int64 back = {-1}> {
        n = Size(x)  last = Sub(n, one)  r = Range(last, back, back)  y = Gather(x, r) }""",
    ),
    (
        "inverse_product",
        [3],
        "<float one = {1}> { i = Identity(x)  e = Exp(x)  d = Div(one, e)  y = Mul(d, i) }",
    ),
    ("false_normalization", [3, 3], normalization(power=4)),
    ("false_normalization", [3, 3], normalization(difference="Sub(m, x)")),
    ("false_normalization", [3, 3], normalization(kept=0)),
    (
        "false_normalization",
        [3, 3],
        normalization()
        .replace("m = ReduceMean(x", "d = Cast<to = 11>(x)  f = Cast<to = 1>(d)  m = ReduceMean(f")
        .replace("Sub(x", "Sub(f"),
    ),
    (
        "widened_normalization",
        [3, 3],
        normalization()
        .replace("m = ReduceMean(x", "d = Cast<to = 10>(x)  f = Cast<to = 1>(d)  m = ReduceMean(f")
        .replace("Sub(x", "Sub(f"),
    ),
    ("fused_rank", [3], "<float[1, 1] c = {1.702}> { m = Mul(x, c)  s = Sigmoid(m)  y = Mul(x, s) }"),
    ("magnified_tail", [3], "<float c = {20}> { m = Sub(x, c)  s = Sigmoid(m)  y = Log(s) }"),
    (
        "stated_int8",
        [2, 3],
        f"<{GRID}> {{ q = QuantizeLinear<output_dtype = 3>(x, s, z)  y = DequantizeLinear(q, s, z) }}",
    ),
    (
        "moved_int8",
        [2, 3],
        f"<{GRID}> {{ q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Transpose(d) }}",
    ),
    (
        "spreading_quantization",
        [2, 3],
        f"""<{GRID}, int8 high = {{120}}> {{
        q = QuantizeLinear(x, s, high)  d = DequantizeLinear(q, s, high)
        r = QuantizeLinear(d, s, z)  y = DequantizeLinear(r, s, z) }}""",
    ),
]
