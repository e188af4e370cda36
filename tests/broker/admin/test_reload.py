"""The phases of a reload, one heartbeat at a time."""

from jitney.base.records import ModelState, ReloadStep
from support.hand import Hand


def test_after_an_outage_a_reload_waits_for_the_workers_that_have_yet_to_return(rig, inside):
    hand, late = Hand(rig.url), Hand(rig.url, "late")
    assert hand.pull() == late.pull() == []
    loaded = ModelState("v1", True, rig.admin().reload(), ReloadStep("loaded", "v2"))

    def phase():
        hand.beat()
        hand.upkeep()
        return hand.reload_phase(loaded)

    assert phase() == "loading"
    inside.pass_outage(hand, late)
    assert phase() == "loading"
    inside.end_grace_period()
    assert phase() == "switching", "it has had its time, and is taken for dead"


def test_a_reload_is_shown_for_a_day(rig, monkeypatch):
    Hand(rig.url).pull()
    reload_id = rig.admin().reload()
    assert rig.admin().reload_progress().order.id == reload_id
    monkeypatch.setattr("jitney.broker.admin.queue_admin._RELOAD_SHOWN_S", -1)
    assert rig.admin().reload_progress() is None
