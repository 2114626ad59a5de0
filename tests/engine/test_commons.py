import os
import random
from collections import Counter

from stoker import system
from stoker.engine.commons import Commons, Log
from stoker.engine.router import Router
from stoker.engine.suspects import Identity, Suspects


def two_seats():
    memory = system.anonymous_file("test")
    return [Commons(each, seat, 2) for seat, each in enumerate((memory, os.dup(memory)))]


def test_a_log_keeps_the_newest_records_whole_however_often_it_wraps(request):
    file, marks = (
        os.fdopen(system.anonymous_file("test"), "r+b"),
        memoryview(bytearray(24)).cast("q"),
    )
    request.addfinalizer(file.close)
    file.truncate(1000)
    writer, reader = Log(file, 0, 1000, marks), Log(file, 0, 1000, marks)
    rng, written = random.Random(0), []
    for _ in range(300):
        written.append(rng.randbytes(rng.randrange(300)))
        writer.append(written[-1])
        kept = [reader.read(position) for position, _ in reader.since(0)]
        assert kept == written[-len(kept) :]
        assert reader.newest == written[-1]
        assert kept == written or sum(len(r) + 8 for r in written[-len(kept) - 1 :]) > 1000
    assert reader.read(0) is None


def test_a_conviction_holds_at_every_front():
    here, there = map(Suspects, two_seats())
    for _ in range(2):
        assert not there.is_refused(b"bad")
        here.judge([(Identity(b"bad", None), 0, 1)], alone=True, outside=False)
    assert there.is_refused(b"bad")


def test_fronts_route_a_conversation_alike_until_its_replica_is_far_busier():
    here, there = (Router(seat.prefixes) for seat in two_seats())
    turn = list(range(640))
    assert here.choose(turn, None, {0: 1, 1: 0}) == 1
    assert there.choose(turn, "salted", {0: 0, 1: 1}) == 0
    assert there.choose([*turn, 1], None, {0: 0, 1: 9}) == 1
    assert there.choose([*turn, 1], None, {0: 0, 1: 11}) == 0


def test_a_common_system_prompt_does_not_draw_everyone_to_one_replica():
    router, loads = Router(Commons().prefixes), Counter(dict.fromkeys(range(4), 0))
    for user in range(40):
        loads[router.choose([*range(200), *[user] * 100], None, loads)] += 1
    assert set(loads.values()) == {10}
