"""Grids of parameters of which the default run takes only a few points."""

import pytest


def some(cases, *usual):
    """All but the `usual` ones are opt-in, by `-m exhaustive`."""
    return [pytest.param(*case, marks=() if case in usual else pytest.mark.exhaustive) for case in cases]
