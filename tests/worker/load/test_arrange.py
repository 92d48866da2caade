"""Dealing layers to cards, on made-up sizes."""

from hypothesis import given
from hypothesis import strategies as st

from cortexlite.ipc.devices import Device, Neighbours
from cortexlite.ipc.loading import Layer, Load
from cortexlite.worker.load.arrange import Arrangement, Space, Spill
from cortexlite.worker.load.cards import RESERVE, rooms, usable


def model(layers, *, experts, output=30, cache=5, host_experts=None):
    """Each layer has 10 bytes that cannot move, and three tensors of 20 that can."""
    made = []
    for n in range(layers):
        parts = {f"blk.{n}.{part}": 20 for part in ("up", "gate", "down")}
        made.append(Layer(70, experts=parts) if experts else Layer(70, feed_forward=parts))
    return Arrangement([*made, Layer(output)], [cache] * layers + [0], host_experts)


def cards(*sizes):
    return [Space(f"GPU{n}", size, size) for n, size in enumerate(sizes)]


@given(st.integers(1, 12), st.booleans(), st.lists(st.integers(0, 600), min_size=1, max_size=4))
def test_no_card_overflows_and_none_leaves_room_for_more_than_a_tensor(layers, experts, sizes):
    arrangement, room = model(layers, experts=experts), {c.card: c.plain for c in cards(*sizes)}
    placement = arrangement.best(cards(*sizes), Spill.LAYERS)
    if placement is None:
        assert max(sizes) < 30
        return
    used = [sum(use) for use in arrangement.use(placement)]
    spare = [room[name] - taken for (name, _), taken in zip(placement.cards, used, strict=True)]
    assert min(spare) >= 0
    if placement.layers <= layers:
        assert max(spare) < 20
    if arrangement.best(cards(*sizes), Spill.NOTHING):
        assert (placement.layers, placement.host_tensors) == (layers + 1, ())


def test_experts_leave_before_a_layer_does_and_the_first_layers_lose_them():
    placement = model(4, experts=True).best(cards(250), Spill.EXPERTS)
    assert placement.cards == (("GPU0", 5),)
    assert placement.host_tensors == ("blk.0.up", "blk.0.gate", "blk.0.down", "blk.1.up")
    assert model(4, experts=True).best(cards(89), Spill.EXPERTS) is None
    assert model(4, experts=False).best(cards(250), Spill.EXPERTS) is None


def test_experts_that_were_asked_for_stay_and_no_others_leave():
    arrangement = model(4, experts=True, host_experts=1)
    assert len(arrangement.best(cards(1000), Spill.NOTHING).host_tensors) == 3
    assert arrangement.best(cards(250), Spill.EXPERTS) is None


def test_cards_share_a_model_by_their_room_and_one_that_can_hold_the_output_takes_it():
    assert model(11, experts=False, output=75).best(cards(2000, 1000), Spill.NOTHING).cards == (
        ("GPU0", 8),
        ("GPU1", 4),
    )
    assert model(4, experts=False, output=200).best(cards(350, 150), Spill.NOTHING).cards == (
        ("GPU1", 2),
        ("GPU0", 3),
    )


def test_a_split_is_kept_even_when_layers_must_leave():
    arrangement = model(11, experts=False, output=75)
    found = arrangement.best(cards(10_000, 160), Spill.LAYERS, split=[3, 1])
    assert found.cards == (("GPU0", 8), ("GPU1", 2))


def gpu(name, gib, **facts):
    return Device(name, "", gib * 2**30, gib * 2**30, own_memory=True, **facts)


def test_an_integrated_gpu_counts_only_when_this_machine_has_no_other():
    shared, own, lent = gpu("a", 30, integrated=True), gpu("b", 6), gpu("c", 8, lender="h:1")
    assert usable([lent, shared, own]) == [lent, own]
    assert usable([lent, shared]) == [lent, shared]


def test_a_portable_build_passes_over_intels_integrated_graphics(monkeypatch):
    intel, amd = (
        Device("Vulkan0", name, 2**33, 2**33, own_memory=True, integrated=True)
        for name in ("Intel(R) Iris(R) Xe Graphics", "AMD Radeon 780M")
    )
    assert usable([intel]) == [intel]
    monkeypatch.setattr("cortexlite.worker.load.cards.has_module", lambda name: True)
    assert (usable([intel]), usable([amd])) == ([], [amd])


def test_what_our_other_models_hold_counts_even_where_the_device_does_not_see_it():
    load = Load(threads=1, path="", task="generation", context=2)
    load.neighbours = Neighbours(staying={"a": 3 * 2**30})
    assert rooms(load, [gpu("a", 8)]) == {"a": 5 * 2**30 - RESERVE}
