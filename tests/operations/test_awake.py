import os

import pytest

from router.processes.awake import LINGER_SECONDS, Awake
from tests.support.router import is_running, wait_for


class Caffeinate:
    """A program that notes its pid and arguments, and waits."""

    def __init__(self, folder):
        self.path, self._notes = folder / "caffeinate", folder / "runs"
        self._notes.touch()
        self.path.write_text(f"#!/bin/sh\necho $$ \"$@\" >> '{self._notes}'\nexec sleep 120\n")
        self.path.chmod(0o755)

    def runs(self):
        return [line.split() for line in self._notes.read_text().splitlines()]

    def pid(self, run):
        wait_for(lambda: len(self.runs()) > run)
        return int(self.runs()[run][0])


@pytest.fixture
def caffeinate(tmp_path):
    return Caffeinate(tmp_path)


@pytest.fixture
async def awake(caffeinate):
    awake = Awake(str(caffeinate.path))
    yield awake
    await awake.close()


async def test_one_process_covers_a_run_of_requests_and_ends_after_the_last(awake, caffeinate):
    await awake.update(False, 0)
    await awake.update(True, 100)
    pid = caffeinate.pid(0)
    await awake.update(False, 101)
    await awake.update(True, 1000)
    await awake.update(False, 1000 + LINGER_SECONDS - 1)
    assert is_running(pid)
    await awake.update(False, 1000 + LINGER_SECONDS)
    assert not is_running(pid)
    assert caffeinate.runs() == [[str(pid), "-i", "-w", str(os.getpid())]]


async def test_a_process_that_died_is_replaced_and_closing_ends_it(awake, caffeinate):
    await awake.update(True, 0)
    os.kill(first := caffeinate.pid(0), 9)
    wait_for(lambda: not is_running(first))
    await awake.update(True, 1)
    assert is_running(second := caffeinate.pid(1))
    await awake.close()
    assert not is_running(second)


async def test_a_program_that_cannot_run_costs_one_warning(tmp_path, caplog):
    awake = Awake(str(tmp_path / "missing"))
    for now in range(3):
        await awake.update(True, now)
    assert caplog.text.count("can't keep the machine awake") == 1
