"""Ops of detection, of caches, of signals and of text."""

import numpy as np

BOXES, SCORES, CACHE, UPDATE = (1, 6, 4), (1, 2, 6), (2, 4, 5), (2, 3, 5)
WORDS = [np.int64([1, 2, 3])]
GRAMS = {
    "mode": "TF",
    "min_gram_length": 1,
    "max_gram_length": 2,
    "max_skip_count": 0,
    "pool_int64s": [1, 2, 1, 2],
    "ngram_counts": [0, 2],
    "ngram_indexes": [0, 1, 2],
}

ERRORS = [
    ("nms.shapes", "4 coordinates", "NonMaxSuppression", 11, [(1, 6, 5), SCORES], {}),
    ("nms.shapes", r"scores the shape \[1, 6, 6\]", "NonMaxSuppression", 10, [BOXES, (1, 6, 2)], {}),
    ("nms.settings", "iou_threshold is 50", "NonMaxSuppression", 21, [BOXES, SCORES, [3], np.float32([50])], {}),
    ("nms.settings", "center_point_box is 2", "NonMaxSuppression", 21, [BOXES, SCORES], {"center_point_box": 2}),
    ("roialign.batch", "holds 2.*2 images", "RoiAlign", 16, [(2, 1, 8, 8), (2, 4), [0, 2]], {}),
    ("scatter.cache", "batch axis", "TensorScatter", 24, [CACHE, UPDATE], {"axis": 0}),
    ("scatter.cache", "more room", "TensorScatter", 24, [UPDATE, CACHE], {}),
    ("scatter.cache", r"update the shape \[2, 3, 5\]", "TensorScatter", 24, [CACHE, (2, 3, 4)], {}),
    ("scatter.cache", "holds 2.*0 to 1", "TensorScatter", 24, [CACHE, UPDATE, [1, 2]], {}),
    ("signal.empty_frame", "0 samples", "STFT", 17, [(1, 15, 1), 8, None, 0], {}),
    ("signal.parts", "last axis of size 1", "DFT", 17, [(1, 10, 10)], {}),
    (
        "rotary.shapes",
        r"sin_cache the shape \[9, 4\]",
        "RotaryEmbedding",
        23,
        [(1, 1, 1, 8), (9, 4), (2, 4), [[0]]],
        {},
    ),
    ("ngram.lengths", "min_gram_length is 3", "TfIdfVectorizer", 9, WORDS, {**GRAMS, "min_gram_length": 3}),
    ("ngram.pool", "2-grams the items 1 to 4", "TfIdfVectorizer", 9, WORDS, {**GRAMS, "ngram_counts": [0, 1]}),
    ("ngram.pool", "has 3 n-grams", "TfIdfVectorizer", 9, WORDS, {**GRAMS, "ngram_indexes": [0, 1]}),
]

WARNINGS = [
    ("signal.frame", "16 samples", "STFT", 17, [(1, 15, 1), 8, (16,)], {}),
    ("roialign.runtime", "-1", "RoiAlign", 16, [(2, 1, 8, 8), (1, 4), [0]], {"sampling_ratio": -1}),
    ("affinegrid.runtime", "refuses", "AffineGrid", 20, [(1, 2, 3), [1, 1, 0, 4]], {}),
    ("ngram.runtime", "max_gram_length 3", "TfIdfVectorizer", 9, WORDS, {**GRAMS, "max_gram_length": 3}),
    ("ngram.runtime", "twice", "TfIdfVectorizer", 9, WORDS, {**GRAMS, "pool_int64s": [1, 1, 1, 2]}),
]
