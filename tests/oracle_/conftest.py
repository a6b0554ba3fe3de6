import pytest

from tests.oracle_.samples import packed

LAYOUTS = {
    "one-token": packed([1], [1]),
    "ragged": packed([11], [11], [11]),
    "packed": packed([1, 10, 2], [8, 1, 4]),
}


@pytest.fixture(params=LAYOUTS)
def positions(request):
    """Each way in which documents can lie in the rows of a batch."""
    return LAYOUTS[request.param]
