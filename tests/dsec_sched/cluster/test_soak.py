import pytest

from scripts import soak


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_short_soak_breaks_no_promise():
    outcome = soak.run(120, 300, ["fullvm"])
    assert outcome.witness.broken == []
    assert outcome.rollouts
    assert outcome.witness.faults
