"""Matrix products, Einsum and attention."""

import numpy as np

M, Q, PACKED = (2, 3), (2, 4, 5, 8), (2, 5, 32)
BYTES = [np.zeros(M, "uint8"), np.zeros((3, 4), "uint8")]

ERRORS = [
    ("matmul.rank", "A is a scalar", "MatMul", 21, [(), (2,)], {}),
    ("matmul.inner", "3 and 2", "MatMul", 21, [M, M], {}),
    ("matmul.inner", "2 and 3.*transA=1", "Gemm", 21, [M, (3, 4)], {"transA": 1}),
    ("matmul.inner", "2 and 3", "Gemm", 29, [(5, 2, 3), (3, 4)], {"transA": 1}),
    ("matmul.batch", "2 and 5", "MatMul", 21, [(2, 3, 3), (5, 3, 3)], {}),
    ("gemm.bias", r"\[2, 4\]", "Gemm", 21, [M, (3, 4), (2,)], {}),
    ("gemm.rank", "opset 29", "Gemm", 28, [(5, 2, 3), (3, 4)], {}),
    ("gemm.rank", r"B \[3\]", "Gemm", 29, [M, (3,)], {}),
    ("broadcast.unavailable", r"C \[4\].*broadcast=1", "Gemm", 6, [M, (3, 4), (4,)], {}),
    ("det.square", "not square", "Det", 21, [M], {}),
    ("trilu.shapes", "rank 1", "Trilu", 21, [(3,)], {}),
    ("einsum.equation", "'i..j' is not a term", "Einsum", 12, [M], {"equation": "i..j->i"}),
    ("einsum.equation", "k, which no input has", "Einsum", 12, [M], {"equation": "ij->ik"}),
    ("einsum.equation", "i twice", "Einsum", 12, [M], {"equation": "ij->ii"}),
    ("einsum.equation", "1 terms for 2", "Einsum", 12, [M, M], {"equation": "ij->i"}),
    ("einsum.rank", "names 3 axes", "Einsum", 12, [M], {"equation": "ijk"}),
    ("einsum.rank", "1 axes in one", "Einsum", 12, [M, (5, 2, 3)], {"equation": "...j,...j->..."}),
    ("einsum.sizes", r"j is 2 in Inputs\[1\]", "Einsum", 12, [M, M], {"equation": "ij,jk->ik"}),
    ("einsum.sizes", "diagonal", "Einsum", 12, [(1, 3)], {"equation": "ii"}),
    ("attention.rank", "differ in rank", "Attention", 23, [PACKED, Q, Q], {}),
    ("attention.heads", "q_num_heads", "Attention", 23, [PACKED] * 3, {}),
    ("attention.heads", "divisor of 32", "Attention", 23, [PACKED] * 3, {"q_num_heads": 3, "kv_num_heads": 3}),
    ("attention.heads", "4 heads", "Attention", 23, [Q, (2, 3, 5, 8), (2, 3, 5, 8)], {}),
    ("attention.shapes", r"head sizes .* \[8, 6\]", "Attention", 23, [Q, (2, 4, 5, 6), Q], {}),
    ("attention.settings", "is 4", "Attention", 23, [Q, Q, Q], {"qk_matmul_output_mode": 4}),
    ("attention.cache", "Only one", "Attention", 23, [Q, Q, Q, None, Q], {}),
    ("attention.cache", "past_value", "Attention", 23, [Q, Q, Q, None, Q, (2, 4, 6, 8)], {}),
    ("attention.mask", r"attn_mask \[5, 3\]", "Attention", 23, [Q, Q, Q, (5, 3)], {}),
    ("attention.mask", r"attn_mask \[5, 6\]", "Attention", 24, [Q, Q, Q, (5, 6)], {}),
    ("attention.cache", "holds 6.*5 keys", "Attention", 24, [Q, Q, Q, None, None, None, [5, 6]], {}),
    ("rotary.positions", "holds 9", "RotaryEmbedding", 23, [Q, (9, 4), (9, 4), np.arange(10).reshape(2, 5)], {}),
    ("rotary.shapes", r"cos_cache the shape \[2, 5, 4\]", "RotaryEmbedding", 23, [Q, (2, 5, 8), (2, 5, 8)], {}),
]

WARNINGS = [
    ("matmul.quantization", r"a_zero_point \[2\]", "MatMulInteger", 10, [*BYTES, np.uint8([0, 0])], {}),
    ("matmul.quantization", "each column", "MatMulInteger", 10, [*BYTES, None, np.uint8([0, 0, 0])], {}),
    ("attention.runtime", r"end in the sizes \[5, 5\]", "Attention", 23, [Q, Q, Q, (2, 1, 1, 5)], {}),
    ("einsum.runtime", "drops", "Einsum", 12, [M], {"equation": "...j->j"}),
    ("einsum.runtime", "'->Ba'", "Einsum", 12, [M], {"equation": "aB"}),
]
