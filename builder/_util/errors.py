"""One exception class for each kind of failure. A wrong node raises `verify.VerifyError`."""


class BuildError(ValueError):
    """A misuse of the builder, such as a value outside its branch or a repeated name."""


class MissingGradientError(BuildError):
    """A gradient would have to pass through a node that has no rule for it."""


class ConversionError(BuildError):
    """Some nodes have no exact form at the requested opset."""

    _works_at: int | None = None  # the nearest opset that suits the whole model, if it is known


class FeedError(ValueError):
    """An array is missing, or does not fit the input or the weight that it is meant for."""


class CheckpointError(ValueError):
    """A file is not a checkpoint, or does not fit this trainer."""


class RunError(RuntimeError):
    """onnxruntime refused to load or to run the graph."""


class NonFiniteError(FloatingPointError):
    """A training step gave a NaN or an infinity, and was not applied."""
