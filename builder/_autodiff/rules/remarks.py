"""What the manual says of ops that are differentiated through their decompositions."""

from builder._autodiff.registry import REMARKS

REMARKS["Attention"] = "It needs the rank of the mask, and with `q_num_heads` that of Q, K or V."
REMARKS["RotaryEmbedding"] = "With `num_heads` it needs the rank of X."
REMARKS["Einsum"] = "An operand under an ellipsis needs a known rank."
REMARKS["GroupedMatMul"] = "Its gradient multiplies every row by every group."
REMARKS["TensorScatter"] = "It needs the rank of its input."
REMARKS["LogCumSumExp"] = "It needs the rank of X. An axis of symbolic size may have up to 2³¹ elements."
REMARKS["GroupNormalization"] = "From opset 21. onnx has withdrawn the version of opset 18, and its checker refuses it."
