import pytest

from .recordings import Player, run_scenario
from .scenarios import SCENARIOS


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_recorded_scenario_has_expected_result(scenario):
    player = Player(scenario)
    run_scenario(scenario, player)
    assert player.remaining_turns == []
