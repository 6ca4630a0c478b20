"""Parameters for a test that runs over every task, family or layer."""

import pytest


def sweep(cases, *, quick):
    """The cases, with all but those in `quick` left to the long tests."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
