from stoker.engine.suspects import Identity, Suspects

A, B = Identity(b"a", None), Identity(b"b", None)


def die(suspects, *spans, outside=False):
    return suspects.judge(spans, alone=len(spans) == 1, outside=outside)


def test_deaths_in_company_isolate_but_never_convict():
    suspects = Suspects()
    verdicts = [die(suspects, (A, 0, 9), (B, 0, 5)) for _ in range(5)]
    assert [v.narrowed for v in verdicts] == [True, True, False, False, False]
    assert not any(v.convicted for v in verdicts)
    assert suspects.runs_alone(A)

    assert [die(suspects, (A, 0, 9)).convicted for _ in range(2)] == [None, b"a"]
    assert (suspects.is_refused(b"a"), suspects.is_refused(b"b")) == (True, False)


def test_a_token_between_two_deaths_acquits():
    suspects = Suspects()
    for position in range(9, 20):
        assert not die(suspects, (A, 0, position)).convicted
        suspects.passed(A, position)


def test_a_long_prompt_that_gets_further_each_time_is_advancing():
    suspects = Suspects()
    verdicts = [die(suspects, (A, start, start + 100)) for start in range(0, 900, 100)]
    assert [(v.advanced, v.convicted) for v in verdicts[1:]] == [(True, None)] * 8


def test_signals_from_outside_take_twice_as_many():
    suspects = Suspects()
    verdicts = [die(suspects, (A, 0, 9), outside=True).convicted for _ in range(4)]
    assert verdicts == [None, None, None, b"a"]
