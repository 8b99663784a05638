import functools

import pytest


@functools.cache
def made_once(make):
    return make()


@pytest.fixture
def case(request):
    """The configuration under test. It keeps its expected answers from one test to the next."""
    return made_once(request.param)
