"""Handles enumerations in which the exporter wrote a number for codes that have no label."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples


def convert_codes_to_categories(samples: Samples, channels: Collection[str]) -> Samples:
    """Convert the numeric samples of `channels` to categories.

    The engine infers a channel's kind from its first sample, so a leading number would make the
    channel numeric and discard every category.
    """
    category = samples.get_category_codes().copy()
    selected = np.array([name in channels for name in samples.names])[samples.channel]
    numeric = selected & (category == NO_CATEGORY) & ~np.isnan(samples.value)
    codes, index = np.unique(samples.value[numeric], return_inverse=True)
    category[numeric] = len(samples.categories) + index
    code_texts = [repr(code).removesuffix(".0") for code in codes.tolist()]
    return replace(samples, categories=[*samples.categories, *code_texts], category=category)
