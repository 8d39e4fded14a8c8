import pytest

from tests.bench.soak import soak


@pytest.mark.slow
def test_a_short_soak_loses_hangs_and_leaks_nothing(tmp_path):
    counts, findings = soak(tmp_path, requests=4000, mischief_seconds=0.5)
    assert not findings
    assert counts["answered"] > 3000
    assert min(counts["kills"], counts["unloads"], counts["hung up"]) > 0
