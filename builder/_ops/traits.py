"""The traits of the standard ops. Analyses and passes ask here, so that a new op is listed once.

Whether an op is random is not listed: `Schema.deterministic` tells.
"""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The op is elementwise over its first input. Any other inputs are scalars.
UNARY = _ops(
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish
    LeakyRelu Log Log1p Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish
    Tan Tanh ThresholdedRelu"""
)
# The op is elementwise arithmetic on two inputs, which broadcast.
ARITHMETIC = _ops("Add Div Mul Pow PRelu Sub")
# The op is elementwise over several inputs, which broadcast.
BROADCASTING = ARITHMETIC | _ops("And Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Or Sum Where Xor")

# The result shares the memory of the first input.
VIEWS = _ops("Flatten Identity Reshape Squeeze Unsqueeze")
# The second input holds positions in the first.
INDEXING = _ops("Gather GatherElements GatherND Scatter ScatterElements ScatterND")
# The op moves, converts or generates data, with no arithmetic.
DATA_MOVEMENT = (
    VIEWS
    | INDEXING
    | _ops(
        """BitCast Cast CastLike CenterCropPad Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace
        Expand EyeLike MaxUnpool NonZero OneHot Optional OptionalGetElement OptionalHasElement Pad Range
        ReverseSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape
        Size Slice SpaceToDepth Split SplitToSequence TensorScatter Tile Transpose Trilu"""
    )
)
# A result holds positions in the first input.
FINDS_POSITIONS = _ops("ArgMax ArgMin NonZero TopK Unique")
# The size of the result depends on the values of the input.
SELECTIONS = _ops("Compress NonZero Unique")
# The result is, or can be, the largest or the smallest of some operands.
EXTREMES = _ops("Max Min ReduceMax ReduceMin ScatterElements")

PRODUCTS = _ops("Conv ConvTranspose Gemm MatMul")
WINDOWED = _ops("AveragePool Conv ConvInteger ConvTranspose LpPool MaxPool")
RECURRENT = _ops("GRU LSTM RNN")
LOSSES = _ops("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
CONTROL_FLOW = _ops("If Loop Scan")
