import functools

import pytest

from tests.families.pairs import make_pair
from tests.support.grid import sampled
from tests.support.published import save_published
from tests.support.tiny_families import CACHE_FAMILIES, USUAL_FAMILIES, shared_model


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of a family's `shared_model`."""

    @functools.cache
    def save(family):
        return save_published(tmp_path_factory.mktemp(family), family, shared_model(family))

    return save


@pytest.fixture(scope="session")
def pair_of(tmp_path_factory):
    return functools.cache(lambda name: make_pair(name, tmp_path_factory.mktemp("pair")))


# These have every kind of cache that the others have.
@pytest.fixture(params=sampled(CACHE_FAMILIES, *USUAL_FAMILIES, "lfm2_moe"))
def family(request):
    return request.param
