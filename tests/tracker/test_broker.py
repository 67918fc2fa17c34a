"""The broker alone, with a clock that the test moves."""

import itertools
import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from kernelfarm.tracker import TrackerSettings
from kernelfarm.tracker.broker import (
    ACCEPT_SECONDS,
    CLEAN_SECONDS,
    FORGET_SECONDS,
    SECONDS_PER_PRIORITY,
    SET_ASIDE_SECONDS,
    Broker,
)
from kernelfarm.tracker.entities import (
    Claim,
    Drain,
    End,
    Evict,
    Identity,
    Offer,
    Reason,
    Remind,
    Report,
    Selector,
    Withdraw,
)


class Clocked(Broker):
    def __init__(self, *names, grace=0, **options):
        self.now, numbers = 0.0, itertools.count()
        super().__init__(
            TrackerSettings(grace=grace, **options), lambda: self.now, lambda: f"lease{next(numbers)}"
        )
        for name in names:
            self.join(Identity(name, "cpu"), Report())

    def advance(self, seconds):
        self.now += seconds
        return self.tick()

    def grant(self, claim):
        (offer,) = self.request(claim)
        assert self.accept(offer.lease)
        return offer

    def hand_back(self, offer):
        self.release(offer.claim)
        return self.update(offer.device, Report(cleaned=offer.lease))


def claim(key="cpu", holder="someone", **options):
    return Claim(Selector(key), holder, **options)


def test_a_low_priority_is_served_however_busy_the_high_ones_are():
    broker = Clocked("a")
    offer, low = broker.grant(claim(priority=10)), claim(priority=-10)
    broker.request(low)
    while offer.claim is not low:
        assert broker.now <= 20 * SECONDS_PER_PRIORITY
        broker.advance(1)
        broker.request(claim(priority=10))
        (offer,) = broker.hand_back(offer)
        broker.accept(offer.lease)
    assert broker.now == 20 * SECONDS_PER_PRIORITY


def test_an_unanswered_offer_goes_to_another_device():
    broker = Clocked("frozen", "well")
    (first,) = broker.request(claim())
    evict, second = broker.advance(ACCEPT_SECONDS)
    assert (type(evict), evict.device) == (Evict, "frozen")
    assert (second.device, second.claim) == ("well", first.claim)
    assert broker.accept(first.lease) is None


def test_an_unknown_key_waits_only_just_after_a_start():
    broker = Clocked("a", grace=5)
    misspelt, early = claim("cpy"), claim("gpu")
    assert broker.request(misspelt) == broker.request(early) == []
    (offer,) = broker.join(Identity("b", "gpu"), Report())
    assert broker.accept(offer.lease)[0] is early
    (end,) = broker.advance(5)
    assert end == End(misspelt, Reason.UNKNOWN, "no device has key cpy. Known keys: cpu, gpu.")
    assert broker.request(claim("cpy"))[0].reason is Reason.UNKNOWN


def test_an_offline_device_is_waited_for_until_it_is_forgotten():
    broker = Clocked("a")
    broker.leave("a", "it rebooted")
    assert broker.request(claim(wait=9)) == []
    assert broker.advance(9)[0].message == "no device with key cpu came free in 9 s: a is offline"
    broker.advance(FORGET_SECONDS)
    assert broker.request(claim())[0].reason is Reason.UNKNOWN


def test_no_wait_is_enough_for_a_device_that_is_only_being_cleaned():
    broker = Clocked("a")
    offer = broker.grant(claim())
    assert broker.request(claim(wait=0))[0].reason is Reason.WAIT_OVER
    broker.release(offer.claim)
    assert broker.request(impatient := claim(wait=0)) == []
    assert broker.update("a", Report(cleaned=offer.lease))[0].claim is impatient


def test_a_full_table_makes_room_by_forgetting_an_offline_device():
    broker = Clocked("a", "b", max_devices=2)
    assert broker.has_room_for("a")
    assert not broker.has_room_for("c")
    broker.leave("a", "gone")
    assert broker.has_room_for("c")
    broker.join(Identity("c", "cpu"), Report())
    assert set(broker.devices) == {"b", "c"}


IDENTITIES = [Identity("a", "cpu", {"rack": "1"}), Identity("b", "cpu"), Identity("c", "gpu", {"rack": "1"})]
SELECTORS = [
    Selector(),
    Selector("cpu"),
    Selector("gpu"),
    Selector("tpu"),
    Selector(name="b"),
    Selector(labels={"rack": "1"}),
]


class Lab(RuleBasedStateMachine):
    """Agents and clients that know only what the effects tell them, acting in any order."""

    def __init__(self):
        super().__init__()
        self.broker = Clocked(grace=3, max_queue=4, max_hold=50)
        self.online = {}  # Each agent's latest report.
        self.dirty = {}  # The lease that each agent was last offered, until it reports it cleaned.
        self.offers = []  # Every offer ever made: an acknowledgement may come very late.
        self.pending = {}  # The offer of each claim that is neither granted nor void.
        self.open = {}  # When each live claim was made.
        self.holds = {}  # The device of each granted claim, and since when.

    def apply(self, effects):
        for effect in effects:
            match effect:
                case Offer(device, lease, claim):
                    assert device not in self.dirty, "offered before it was clean"
                    assert self.usable(device)
                    assert claim in self.open and claim not in self.holds and claim not in self.pending
                    assert claim.selector.fits(self.identity(device))
                    self.dirty[device], self.pending[claim] = lease, effect
                    self.offers.append(effect)
                case End(claim):
                    del self.open[claim]
                    self.holds.pop(claim, None)
                case Evict(device):
                    self.disconnect(device)
                case Withdraw(device, lease):
                    assert self.dirty[device] == lease

    def identity(self, name):
        return next(identity for identity in IDENTITIES if identity.name == name)

    def usable(self, name):
        return name in self.online and not (self.online[name].fault or self.online[name].draining)

    def clean(self, name):
        self.pending = {claim: offer for claim, offer in self.pending.items() if offer.device != name}
        return self.dirty.pop(name, "")

    def disconnect(self, name):
        self.online.pop(name, None)
        self.clean(name)

    @rule(identity=st.sampled_from(IDENTITIES))
    def join(self, identity):
        self.disconnect(identity.name)
        self.online[identity.name] = Report()
        self.apply(self.broker.join(identity, Report()))

    @rule(name=st.sampled_from("abc"))
    def leave(self, name):
        self.disconnect(name)
        self.apply(self.broker.leave(name, "killed"))

    @precondition(lambda self: self.online)
    @rule(
        data=st.data(),
        trouble=st.sampled_from([{}, {}, {}, {"fault": "hot"}, {"draining": True}]),
        clean=st.booleans(),
    )
    def report(self, data, trouble, clean):
        name = data.draw(st.sampled_from(sorted(self.online)))
        self.online[name] = Report(
            **trouble, cleaned=self.clean(name) if clean else self.online[name].cleaned
        )
        self.apply(self.broker.update(name, self.online[name]))

    @rule(
        selector=st.sampled_from(SELECTORS),
        priority=st.sampled_from([-10, 0, 10]),
        wait=st.sampled_from([0, 10, math.inf]),
        hold=st.sampled_from([4, math.inf]),
    )
    def request(self, selector, priority, wait, hold):
        claim = Claim(selector, "someone", priority, wait, hold)
        self.open[claim] = self.broker.now
        self.apply(self.broker.request(claim))

    @precondition(lambda self: self.offers)
    @rule(data=st.data())
    def accept(self, data):
        offer = data.draw(st.sampled_from(self.offers[::-1]))
        accepted = self.broker.accept(offer.lease)
        assert (accepted is not None) == (self.pending.get(offer.claim) is offer)
        if accepted:
            del self.pending[offer.claim]
            self.holds[offer.claim] = offer.device, self.broker.now

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def release(self, data):
        claim = data.draw(st.sampled_from(list(self.open)))
        for table in (self.open, self.holds, self.pending):
            table.pop(claim, None)
        self.apply(self.broker.release(claim))

    @rule(seconds=st.sampled_from([0.1, 1, ACCEPT_SECONDS, CLEAN_SECONDS]))
    def advance(self, seconds):
        self.apply(self.broker.advance(seconds))
        for claim, (_, since) in self.holds.items():
            assert self.broker.now < since + min(claim.hold, 50)
        for claim, waited in self.broker.queue():
            assert waited <= claim.wait + ACCEPT_SECONDS

    @invariant()
    def no_device_has_two_holders(self):
        held = [device for device, _ in self.holds.values()]
        assert len(held) == len(set(held))
        assert all(device in self.online and device in self.dirty for device in held)

    @invariant()
    def no_claim_is_lost_or_in_two_places(self):
        places = [*(claim for claim, _ in self.broker.queue()), *self.pending, *self.holds]
        assert len(places) == len(self.open)
        assert set(places) == set(self.open)

    @invariant()
    def nobody_waits_for_a_free_device(self):
        free = [self.identity(name) for name in self.online if self.usable(name) and name not in self.dirty]
        assert not any(claim.selector.fits(device) for claim, _ in self.broker.queue() for device in free)


TestLab = Lab.TestCase
TestLab.settings = settings(max_examples=150, stateful_step_count=50, deadline=None, derandomize=True)


def test_a_device_that_is_set_aside_is_the_last_choice_and_is_never_withheld():
    broker = Clocked("sick", "well")
    broker.set_aside("sick", "ada", "it is wrong")
    assert [broker.grant(claim()).device for _ in range(2)] == ["well", "sick"]


def test_a_complaint_ends_with_time_a_new_agent_or_its_own_holders_word():
    broker = Clocked("a", "b", "c", "d")
    for name in "abcd":
        broker.set_aside(name, "ada", "it is wrong")
    broker.join(Identity("a", "cpu"), Report())
    broker.set_aside("b", "ada", "")
    broker.set_aside("c", "bob", "")
    broker.advance(SET_ASIDE_SECONDS - 1)
    assert [name for name, device in broker.devices.items() if device.complaint] == ["c", "d"]
    broker.advance(1)
    assert not any(device.complaint for device in broker.devices.values())


def test_a_drained_device_is_never_forgotten_and_its_next_agent_is_told():
    broker = Clocked("a")
    broker.leave("a", "it rebooted")
    broker.drain("a", Drain("ada", "a new fan"))
    broker.advance(2 * FORGET_SECONDS)
    assert broker.request(waiting := claim()) == []
    assert broker.join(Identity("a", "cpu"), Report()) == [Remind("a", True)]
    assert broker.drain("a", None)[-1].claim is waiting


def test_a_drain_that_only_the_agent_remembers_holds_unless_it_was_lifted_meanwhile():
    broker = Clocked()
    broker.join(Identity("a", "cpu"), Report(draining=True))
    assert broker.devices["a"].drain
    broker.leave("a", "it was cut off")
    broker.drain("a", None)
    assert broker.join(Identity("a", "cpu"), Report(draining=True)) == [Remind("a", False)]


def test_forgetting_a_device_ends_only_the_requests_that_no_other_fits():
    broker = Clocked("gone", "busy")
    broker.leave("gone", "it burnt")
    broker.grant(claim())
    broker.request(patient := claim())
    broker.request(stranded := Claim(Selector(name="gone"), "ada"))
    assert broker.forget("gone", "it is scrap") == [End(stranded, Reason.UNKNOWN, "it is scrap")]
    assert [each for each, _ in broker.queue()] == [patient]
