"""Parameters for a test that runs over every task, family or layer."""

import pytest


def sweep(cases, *, quick):
    """The cases, with all but those in `quick` left to the long tests."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
