"""When the weights may change: replies of several engine requests."""

from unittest.mock import Mock

from msgspec.structs import replace

from stoker.engine.training.gate import RequestGate


def change(gate, **fields):
    gate.apply(replace(gate.state, serial=gate.state.serial + 1, **fields))


def add(gate, continued=None):
    request = Mock(was_held=gate.would_hold(continued))
    gate.add(request, continued)
    return request


def test_a_reply_ends_all_its_parts_before_the_weights_change():
    reports = []
    gate = RequestGate(reports.append)
    first = add(gate)
    change(gate, is_switching=True, weight_version="renamed")
    second, newcomer = add(gate, first), add(gate)
    assert (second.was_held, newcomer.was_held) == (False, True)
    second.begin_weight_version.assert_called_once_with("default")
    gate.remove(second)
    assert not reports
    gate.remove(first)
    assert reports == [1]
    change(gate, is_switching=False, weight_version="new")
    newcomer.begin_weight_version.assert_called_with("new")
    newcomer.set_held.assert_called_once_with(False)


def test_the_later_parts_of_an_aborted_reply_never_run():
    reports = []
    gate = RequestGate(reports.append)
    first = add(gate)
    change(gate, is_paused=True, num_aborts=1)
    assert reports == [1]
    change(gate, is_paused=False)
    second = add(gate, first)
    assert second.was_held
    second.abort.assert_called_once()
