"""TfIdfVectorizer. onnxruntime aborts the process on some that are malformed."""

from itertools import pairwise

from verify._catalogue import error, warning
from verify._rules.common import OpCheck, Shapes, check_positive
from verify._rules.settings import check_choices
from verify._site import Site

_OPS = ["TfIdfVectorizer"]

error("ngram.lengths", _OPS, "`min_gram_length` is from 1 to `max_gram_length`. No skip count is negative.", since=9)
error(
    "ngram.pool",
    _OPS,
    "`ngram_counts` cuts the pool into whole n-grams, and `ngram_indexes` has a place of 0 or more for each.",
    since=9,
)
warning("ngram.runtime", _OPS, "The pool has a part for each length that is counted, and no n-gram twice.", since=9)


def _tf_idf(site: Site) -> Shapes:
    check_choices(site)
    check_positive(site, "ngram.lengths", "min_gram_length")
    least, most, skips = (site.attr(name) for name in ("min_gram_length", "max_gram_length", "max_skip_count"))
    if least > most or skips < 0:
        problem = f"min_gram_length is {least}, max_gram_length {most} and max_skip_count {skips}."
        site.fail("ngram.lengths", problem, "Give a minimum of at most the maximum, and a skip count of 0 or more.")
    grams, places = _read_pool(site), site.attr("ngram_indexes")
    if len(places) != len(grams) or min(places, default=0) < 0:
        problem = f"ngram_indexes is {list(places)!s:.80}, and the pool has {len(grams)} n-grams."
        site.fail("ngram.pool", problem, "Give each n-gram a place of 0 or more.")
    if most > len(site.attr("ngram_counts")):
        problem = f"onnxruntime refuses max_gram_length {most}, since ngram_counts has no part for it."
        site.warn("ngram.runtime", problem, "Lower max_gram_length.")
    counted = [gram for gram in grams if least <= len(gram) <= most]
    if len(set(counted)) < len(counted):
        site.warn("ngram.runtime", "The pool has an n-gram twice, which onnxruntime refuses.", "List each once.")
    return None


def _read_pool(site: Site) -> list[tuple[object, ...]]:
    pool, starts = site.attr("pool_strings") or site.attr("pool_int64s", ()), site.attr("ngram_counts")
    grams = []
    for length, (start, end) in enumerate(pairwise([*starts, len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            problem = f"ngram_counts gives the {length}-grams the items {start} to {end} of a pool of {len(pool)}."
            site.fail("ngram.pool", problem, "Give the position in the pool at which each length starts.")
        grams += [pool[first : first + length] for first in range(start, end, length)]
    return grams


CHECKS: dict[str, OpCheck] = {"TfIdfVectorizer": _tf_idf}
