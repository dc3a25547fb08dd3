import pytest

from a2a_receiver import BindingState, BindingTracker


def build_tracker(*binding_ids):
    tracker = BindingTracker()
    for binding_id in binding_ids:
        tracker.add(binding_id, deadline=120)
    return tracker


def test_tracker_without_bindings_is_unsupported():
    assert build_tracker().state == "unsupported"


def test_binding_state_changes_only_on_evidence():
    tracker = build_tracker("a")
    tracker.accept("a")
    assert tracker.state == "pending"
    tracker.confirm("a", "remote-config-id")
    assert (tracker.state, tracker.config_id) == ("confirmed", "remote-config-id")
    tracker.deliver("a")
    tracker.confirm("a")
    assert tracker.state == "delivering"


def test_push_clears_deadline():
    tracker = build_tracker("a")
    assert (tracker.expired(119), tracker.expired(120)) == (False, True)
    tracker.deliver("a")
    assert not tracker.expired(10**9)


def test_old_binding_is_live_until_new_binding_is_accepted():
    tracker = build_tracker("a", "b")
    assert tracker.live_binding_ids == ["a", "b"]
    tracker.accept("b")
    tracker.deliver("a")
    assert tracker.states == {"a": "superseded", "b": "pending"}


def test_rebinds_are_limited_to_three():
    assert build_tracker("a", "b", "c").may_rebind
    assert not build_tracker("a", "b", "c", "d").may_rebind


def test_missing_config_allows_rebind_and_unsupported_push_clears_bindings():
    tracker = build_tracker("a")
    tracker.confirm("a")
    tracker.mark_config_missing()
    assert tracker.may_rebind
    tracker.mark_unsupported()
    assert (tracker.state, tracker.live_binding_ids, tracker.deadline) == (
        "unsupported",
        [],
        None,
    )


@pytest.mark.parametrize("method", ["accept", "confirm", "deliver"])
def test_unknown_binding_id_raises_and_changes_nothing(method):
    tracker = BindingTracker({"first": "pending"})
    with pytest.raises(KeyError, match="'other' has not been added"):
        getattr(tracker, method)("other")
    assert tracker == BindingTracker({"first": BindingState.PENDING})
    assert tracker.may_rebind
