import json
import os

import pytest

from router.memory.learned import Learned, Run

FORMAT_1 = {
    "version": 1,
    "working_set_bytes": 22_000_000_000,
    "models": {"abc": {"name": "whisper", "runs": [{"ready_bytes": 300, "peak_bytes": 500, "load_seconds": 0.5}]}},
}


def learn(folder, fingerprint, *peaks):
    learned = Learned(folder)
    for peak in peaks:
        learned.record(fingerprint, "model", Run(ready_bytes=100, peak_bytes=peak, load_seconds=2))
    learned.save(learned.take_changes())
    return learned.histories[fingerprint]


def test_a_file_of_format_1_opens_whole(tmp_path):
    (tmp_path / "learned.json").write_text(json.dumps(FORMAT_1))
    learned = Learned(tmp_path)
    history = learned.histories["abc"]
    assert (history.least_bytes, history.expected_bytes(pinned=False), history.load_seconds) == (300, 510, 0.5)
    assert learned.working_set_bytes == 22_000_000_000


def test_two_routers_keep_each_others_models(tmp_path):
    first = Learned(tmp_path)
    learn(tmp_path, "second", 200)
    first.record("first", "model", Run(ready_bytes=1, peak_bytes=1, load_seconds=1))
    first.save(first.take_changes())
    assert set(Learned(tmp_path).histories) == {"first", "second"}


def test_one_freak_peak_is_not_expected_again_but_a_repeated_one_is(tmp_path):
    assert learn(tmp_path, "a", 200, 9000).expected_bytes(pinned=False) == 204
    assert learn(tmp_path, "a", 9000).expected_bytes(pinned=False) == 9180
    assert learn(tmp_path, "pin", 9000).expected_bytes(pinned=True) == 102


@pytest.mark.parametrize(
    "damage", [b"", b'{"version": 1, "mod', b"\xff\0\1", b"[]", b'{"models": {"a": {"runs": []}}}']
)
def test_a_damaged_file_costs_a_warning_and_is_replaced(tmp_path, caplog, damage):
    (tmp_path / "learned.json").write_bytes(damage)
    learn(tmp_path, "a", 200)
    assert caplog.text.count("learned afresh") == 1
    assert set(Learned(tmp_path).histories) == {"a"}


def test_a_file_from_a_newer_release_is_left_alone(tmp_path, caplog):
    (path := tmp_path / "learned.json").write_text('{"version": 99}')
    learn(tmp_path, "a", 200)
    assert "newer" in caplog.text
    assert path.read_text() == '{"version": 99}'


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert learn(tmp_path / "file" / "state", "a", 200).least_bytes == 100
    assert "won't survive a restart" in caplog.text


def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path, monkeypatch):
    learn(tmp_path, "old", 200)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    learn(tmp_path, "new", 200)
    assert set(Learned(tmp_path).histories) == {"old"}
    assert os.listdir(tmp_path) == ["learned.json"]
