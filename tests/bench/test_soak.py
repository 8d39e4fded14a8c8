import pytest

from tests.bench.soak import follows_from, soak


def test_a_refusal_is_excused_only_for_as_long_as_the_kills_make_the_backoff():
    refusal = "503 backing_off: it was killed by SIGKILL"
    assert follows_from([0, 3, 9, 16], 23, refusal)
    assert not follows_from([16], 23, refusal)
    assert not follows_from([0, 3, 9, 16], 23, "502 it was killed by SIGKILL")
    assert not follows_from([], 23, refusal)


@pytest.mark.slow
def test_a_short_soak_loses_hangs_and_leaks_nothing(tmp_path):
    counts, findings = soak(tmp_path, requests=4000, mischief_seconds=0.5)
    assert not findings
    assert counts["answered"] > 3000
    assert min(counts["kills"], counts["unloads"], counts["hung up"]) > 0
