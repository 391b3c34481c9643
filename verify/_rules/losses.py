"""The two classification losses."""

from verify._catalogue import error
from verify._rules.common import OpCheck, Shapes, check_rank, check_shape, described, replaced
from verify._rules.settings import check_choices
from verify._site import Site
from verify._sizes import Size, unknown

_LOSSES = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]

error("loss.shapes", _LOSSES, "The scores have the axes [N, C, ...], and the labels the same without C.", since=12)
error("loss.weights", _LOSSES, "There is one weight for each class.", since=12)
error("loss.labels", _LOSSES, "A constant label is a class from 0 to C - 1, or `ignore_index`.", since=12)


def _loss(site: Site) -> Shapes:
    check_choices(site)
    check_rank(site, "loss.shapes", 0, "[N, C, ...]", 2)
    scores, labels = site.shape(0), site.shape(1)
    classes = scores[1] if scores else unknown()
    if scores:
        labels = replaced(scores, 1)
        check_shape(site, "loss.shapes", 1, labels, f"{described(site, 0)} has its classes on axis 1")
    check_shape(site, "loss.weights", 2, [classes], f"{described(site, 0)} has {classes} classes")
    _check_labels(site, classes)
    return [labels if site.attr("reduction") == "none" else (), scores][: site.outputs]


def _check_labels(site: Site, classes: Size) -> None:
    for label in site.numbers(1) or ():
        if label != site.attr("ignore_index") and (label < 0 or (isinstance(classes, int) and label >= classes)):
            problem = f"{site.name(1)} holds {label}, but {described(site, 0)} has {classes} classes."
            site.fail("loss.labels", problem, f"Count classes from 0, or set ignore_index={label} to skip it.")


CHECKS: dict[str, OpCheck] = dict.fromkeys(_LOSSES, _loss)
