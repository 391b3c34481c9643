"""The form of a kernel's gradient that large images get, on small ones."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from builder import Builder
from builder._ops.families import conv
from builder.testing import check_gradients
from verify.strategies import valid_nodes


@pytest.mark.slow
@given(valid_nodes(["Conv", "ConvTranspose"], opset=[11, 21]), st.booleans())
def test_a_product_for_each_tap_matches_finite_differences(case, symbolic):
    assume(not (case.attrs.get("auto_pad", "").startswith("SAME") and "output_shape" in case.attrs))  # may be refused
    b, (image, kernel, *_) = Builder(opset=case.opset), case.inputs
    free = symbolic and "auto_pad" not in case.attrs and "output_shape" not in case.attrs
    sizes = [f"x{axis}" if free and axis != 1 else size for axis, size in enumerate(image.shape)]
    x, w = b.input("x", image.dtype, sizes), b.input("w", kernel.dtype, kernel.shape)
    (y,) = b.emit(case.op, [x, w], case.attrs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv, "LARGE_IMAGE", 0)
        patch.setattr(conv, "_MAX_TAPS", 1000)
        assert "Concat" in [node.op_type for node in b.nodes(b.grad(y, [w]))]
        check_gradients(y, [w], {"x": image, "w": kernel}, samples=8)
        check_gradients(b.grad(y * y, [w])[0], [x], {"x": image, "w": kernel}, samples=8)
