"""Fourier transforms. onnx's inference gives their shapes."""

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, described
from verify._site import Site
from verify._sizes import differ

error("signal.parts", ["DFT", "STFT"], "The last axis of the signal has the size 1 (real) or 2 (complex).", since=17)
error("signal.empty_frame", ["STFT"], "A frame has a sample.", since=17)
warning("signal.frame", ["STFT"], "A frame is no longer than the signal.", since=17)


def _transform(site: Site) -> Shapes:
    signal = site.shape(0)
    if signal and differ(signal[-1], 1) and differ(signal[-1], 2):
        problem = f"The last axis of {described(site, 0)} must hold the real part, or the real and the imaginary."
        site.fail("signal.parts", problem, "Give a real signal a last axis of size 1.")
    return None


def _short_time(site: Site) -> Shapes:
    signal, frames = site.shape(0) or (), site.numbers(3) or site.shape(2) or ()
    if any(isinstance(frame, int) and frame < 1 for frame in frames):
        site.fail("signal.empty_frame", f"A frame has {frames[0]} samples.", "Give a frame_length of 1 or more.")
    for length, frame in zip(signal[1:2], frames, strict=False):
        if isinstance(length, int) and isinstance(frame, int) and frame > length:
            problem = f"onnxruntime refuses frames of {frame} samples from {described(site, 0)}."
            site.warn("signal.frame", problem, "Pad the signal.")
    return _transform(site)


CHECKS: dict[str, OpCheck] = {"DFT": _transform, "STFT": _short_time}
