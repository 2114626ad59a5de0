"""Inputs that the tests of every device share. Importing this needs nothing compiled."""

from stoker.ops.interface import Draw, Routing

ROUTINGS = [
    Routing(3, False),
    Routing(10, True),
    Routing(8, True, sigmoid=True, scale=2.5),
    Routing(4, False, sigmoid=True, groups=6, kept_groups=2),
]
VOCAB = 1003


def random_draw(rng):
    def ids(count):
        return rng.choices(range(VOCAB), k=rng.choice([0, count]))

    return Draw(
        temperature=rng.choice([0, 1e-30, 0.3, 1, 2]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        top_p=rng.choice([1, 1e-30, 0.5, 0.95]),
        top_k=rng.choice([0, 1, 5, 40, 900]),
        seed=rng.getrandbits(64),
        position=rng.randrange(10**6),
        allowed=ids(300),
        banned=ids(50),
        bias=[(token, rng.uniform(-5, 5)) for token in set(ids(20))],
        repetition_penalty=rng.choice([1, 0.5, 1.3]),
        frequency_penalty=rng.choice([0, -0.5, 1]),
        presence_penalty=rng.choice([0, 0.7]),
        prompt=ids(400),
        output=ids(400),
    )
