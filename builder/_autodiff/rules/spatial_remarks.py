"""What the manual says of the spatial ops that are differentiated through their decompositions."""

from builder._autodiff.registry import REMARKS

REMARKS.update(
    GridSample="For X and grid. The mode nearest gives zero for grid.",
    AffineGrid="Refused for align_corners along an axis of size 1, on which implementations disagree.",
    RoiAlign="For X and rois. The mode max takes the largest weighted corner, as onnxruntime and onnx's reference do.",
    Upsample="For X only, from opset 7.",
)
