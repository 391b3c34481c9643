"""Resize, Upsample and the ops that sample at coordinates."""

X, TWICE = (1, 4, 8, 8), [1.0, 1.0, 2.0, 2.0]
NOT_LARGER = {"keep_aspect_ratio_policy": "not_larger"}
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}

ERRORS = [
    ("resize.target", "Both", "Resize", 13, [X, None, TWICE, [1, 4, 2, 2]], {}),
    ("resize.target", "Neither", "Resize", 13, [X], {}),
    ("resize.target", "not_larger", "Resize", 18, [X, None, TWICE], NOT_LARGER),
    ("resize.axes", "twice", "Resize", 18, [X, None, [2.0, 2.0]], {"axes": [3, -1]}),
    ("resize.length", "sizes has 2 values", "Resize", 13, [X, None, None, [4, 4]], {}),
    ("resize.length", "roi has 0 values", "Resize", 13, [X, None, TWICE], CROP),
    ("resize.scales", "holds 0", "Resize", 10, [X, [1.0, 1.0, 0.0, 2.0]], {}),
    ("resize.scales", "only enlarges", "Upsample", 7, [X], {"scales": [1.0, 1.0, 0.5, 2.0]}),
    ("attribute.choice", "'cubic'.*opset 11 or later", "Resize", 10, [X, TWICE], {"mode": "cubic"}),
    ("attribute.choice", "'bilinear'.*opsets 16 to 19", "GridSample", 20, [X, (1, 2, 2, 2)], {"mode": "bilinear"}),
    ("gridsample.shapes", r"grid the shape \[1, 5, 5, 2\]", "GridSample", 16, [X, (1, 5, 5, 3)], {}),
    ("gridsample.shapes", "rank 5", "GridSample", 16, [(1, 1, 2, 2, 2), (1, 2, 2, 2, 3)], {}),
    ("affinegrid.shapes", r"theta the shape \[1, 2, 3\]", "AffineGrid", 20, [(1, 3, 4), [1, 1, 4, 4]], {}),
    ("roialign.shapes", "4 coordinates", "RoiAlign", 16, [X, (1, 5), [0]], {}),
]

WARNINGS = [
    ("resize.rounding", "size 6, but 7", "Resize", 13, [(10,), None, [0.7]], {}),
    ("resize.runtime", "mode 'linear'", "Resize", 13, [X, None, [1.0, 2.0, 2.0, 2.0]], {"mode": "linear"}),
    ("resize.runtime", "antialias", "Resize", 18, [X, None, TWICE], {"antialias": 1}),
    ("resize.runtime", "negative", "Resize", 18, [X, None, None, [4]], {"axes": [-1], **NOT_LARGER}),
    ("gridsample.runtime", "1 spatial axes", "GridSample", 20, [(1, 1, 3), (1, 2, 1)], {}),
]
