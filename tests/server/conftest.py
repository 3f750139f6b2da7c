import pytest
from serving import serving
from support import eager

from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.prediction import PredictionDrafter


@pytest.fixture(scope="module")
def served(smol):
    with serving(eager(smol, PredictionDrafter(), LookupDrafter(), rows=16)) as running:
        yield running


@pytest.fixture(scope="module")
def plain(smol):
    return smol.with_draft("none")
