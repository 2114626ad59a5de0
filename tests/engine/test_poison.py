"""Which sequences of crashes isolate a request, and which reject it as poison."""

from stoker.engine.poison import PoisonDetector, SequenceKey

A = SequenceKey(b"a", None)
B = SequenceKey(b"b", None)


def crash(detector, *in_flight, is_external=False):
    return detector.diagnose(in_flight, was_isolated=len(in_flight) == 1, is_external=is_external)


def test_crashes_in_a_shared_batch_isolate_but_never_reject():
    detector = PoisonDetector()
    diagnoses = [crash(detector, (A, 0, 9), (B, 0, 5)) for _ in range(5)]
    assert [each.narrowed_suspects for each in diagnoses] == [True, True, False, False, False]
    assert not any(each.poison_digest for each in diagnoses)
    assert detector.should_isolate(A)

    assert [crash(detector, (A, 0, 9)).poison_digest for _ in range(2)] == [None, b"a"]
    assert detector.is_rejected(b"a")
    assert not detector.is_rejected(b"b")


def test_a_token_between_two_crashes_clears_a_suspect():
    detector = PoisonDetector()
    for position in range(9, 20):
        assert not crash(detector, (A, 0, position)).poison_digest
        detector.record_progress(A, position)


def test_a_long_prompt_that_gets_further_each_time_is_making_progress():
    detector = PoisonDetector()
    diagnoses = [crash(detector, (A, start, start + 100)) for start in range(0, 900, 100)]
    assert [(each.made_progress, each.poison_digest) for each in diagnoses[1:]] == [
        (True, None)
    ] * 8


def test_rejection_takes_twice_as_many_external_kills():
    detector = PoisonDetector()
    digests = [crash(detector, (A, 0, 9), is_external=True).poison_digest for _ in range(4)]
    assert digests == [None, None, None, b"a"]
