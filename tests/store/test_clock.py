"""The store clock across wall clock steps, machine suspends and reboots."""

import time
from contextlib import ExitStack

import pytest

from a2a_receiver.store.database import Mode

from ..support.databases import open_database, run_transaction

HOUR = 3600


class FakeMachine:
    """Manually advanced wall and monotonic clocks, shared by the databases opened on one store."""

    def __init__(self, store, stack):
        self.wall_time, self.monotonic_time = time.time(), 5000.0
        self._store, self._stack = store, stack

    def open_database(self):
        clocks = {"clock": lambda: self.wall_time, "monotonic": lambda: self.monotonic_time}
        return self._stack.enter_context(open_database(self._store, **clocks))

    def advance_clocks(self, seconds):
        self.wall_time += seconds
        self.monotonic_time += seconds


@pytest.fixture
def machine(tmp_path):
    with ExitStack() as stack:
        yield FakeMachine(tmp_path / "db", stack)


def read_store_time(database, mode=Mode.WRITE):
    return run_transaction(database, lambda tx: tx.now, mode)


def approx_time(timestamp, tolerance=0.01):
    return pytest.approx(timestamp, abs=tolerance, rel=0)


@pytest.mark.parametrize("step", [-HOUR, 60])
def test_store_clock_does_not_step_and_converges_on_wall_clock(machine, step):
    writer, reader = machine.open_database(), machine.open_database()
    machine.advance_clocks(HOUR)
    previous_time = read_store_time(writer)
    machine.wall_time += step
    new_database = machine.open_database()
    assert [
        read_store_time(writer),
        read_store_time(reader, Mode.READ),
        read_store_time(new_database),
    ] == [approx_time(previous_time)] * 3

    for _ in range(11 * HOUR // 30):
        machine.advance_clocks(30)
        current_time = read_store_time(writer)
        assert 26.9 < current_time - previous_time < 30.7
        assert [
            read_store_time(reader, Mode.READ),
            read_store_time(new_database),
            reader.now(),
        ] == [approx_time(current_time)] * 3
        previous_time = current_time
    assert previous_time == approx_time(machine.wall_time)


@pytest.mark.parametrize("mode", [Mode.READ, Mode.WRITE])
@pytest.mark.parametrize("monotonic_includes_suspend", [True, False])
def test_store_clock_advances_during_suspend(machine, mode, monotonic_includes_suspend):
    database = machine.open_database()
    machine.wall_time += 8 * HOUR
    machine.monotonic_time += 8 * HOUR if monotonic_includes_suspend else 1
    assert read_store_time(database, mode) == approx_time(machine.wall_time)


@pytest.mark.parametrize("downtime", [90, -HOUR])
def test_store_clock_resumes_from_wall_clock_after_reboot_and_never_decreases(machine, downtime):
    database = machine.open_database()
    machine.advance_clocks(HOUR)
    previous_time = read_store_time(database)
    database.close()
    machine.wall_time, machine.monotonic_time = machine.wall_time + downtime, 10
    assert read_store_time(machine.open_database()) == approx_time(previous_time + max(0, downtime))


@pytest.mark.parametrize("step", [-HOUR, 60])
def test_host_clock_step_does_not_affect_postgresql_store_clock(cluster, step):
    store, skew = cluster.create_database(), 0
    clocks = {"clock": lambda: time.time() + skew, "monotonic": time.monotonic}
    with open_database(store, **clocks) as database:
        skew = step
        with open_database(store, **clocks) as new_database:
            assert [database.now(), read_store_time(database), read_store_time(new_database)] == [
                approx_time(time.time(), 5)
            ] * 3


def test_injected_clock_step_is_applied_immediately(store):
    timestamp = time.time()
    with open_database(store, lambda: timestamp) as database:
        timestamp += 60
        assert [read_store_time(database), read_store_time(database)] == [
            approx_time(timestamp)
        ] * 2
