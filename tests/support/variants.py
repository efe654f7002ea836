"""The variants of cukern's kernels that the tests compile: all of them, or a covering sample."""

import collections
import functools

from cukern.toolchain.source import BUILT_IN


def covering_sample(variants):
    """With every template argument, and every combination of those that are sizes or flags.

    A dense and a grouped product have sizes of their own.
    """

    def traits(variant):
        sizes = tuple(value for value in variant.template.values() if isinstance(value, int))
        product = variant.template.get("Product", "").partition("<")[0]
        return {(product, sizes), *((name, str(value)) for name, value in variant.template.items())}

    left = set().union(*map(traits, variants))
    while left:
        yield (best := max(variants, key=lambda variant: len(traits(variant) & left)))
        left -= traits(best)


@functools.cache
def to_compile(everything):
    of_kernel = collections.defaultdict(list)  # over all the parts of its file
    for kernel in BUILT_IN:
        of_kernel[kernel.name] += kernel.variants
    choose = list if everything else covering_sample
    return [variant for each in of_kernel.values() for variant in choose(each)]
