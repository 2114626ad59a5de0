"""Random GBNF grammars, with their languages computed independently of the code under test."""

ALPHABET = "abé"
_CLASSES = {"[ab]": "ab", "[^a]": "bé", ".": "abé", "[b-é]": "bé", "[\\xe9]": "é"}
_COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 9)}


def random_grammar(rng, max_length):
    """Return a grammar, and all of its texts over ALPHABET of up to `max_length` characters."""
    names = ["root", "start", "Item", "item"][: rng.randint(1, 4)]
    texts = {name: set() for name in names}

    def join(firsts, seconds):
        return {a + b for a in firsts for b in seconds if len(a + b) <= max_length}

    def repeated(items, min_count, max_count):
        powers = [{""}]
        for _ in range(max_count):
            powers.append(join(powers[-1], items))
        return set().union(*powers[min_count:])

    def expression(depth):
        """Return an expression's GBNF, and a function for its texts given the rules' so far."""
        kind = rng.choice("llccrr" if not depth else "lcrsssaaqq")
        if kind == "l":
            text = "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 1, 2, 2, 3])))
            return f'"{text}"', lambda: {text}
        if kind == "c":
            spelling = rng.choice(list(_CLASSES))
            return spelling, lambda: set(_CLASSES[spelling])
        if kind == "r":
            name = rng.choice(names)
            return name, lambda: texts[name]
        (a, first), (b, second) = expression(depth - 1), expression(depth - 1)
        if kind == "s":
            return f"{a} {b}", lambda: join(first(), second())
        if kind == "a":
            return f"({a} | {b})", lambda: first() | second()
        count = rng.choice(list(_COUNTS))
        return f"({a}){count}", lambda: repeated(first(), *_COUNTS[count])

    rules = {name: [expression(3) for _ in range(rng.randint(1, 3))] for name in names}
    before = None
    while texts != before:  # The least fixed point.
        before = dict(texts)
        for name, options in rules.items():
            texts[name] = set().union(*(language() for _, language in options))
    lines = [f"{name} ::= {' | '.join(text for text, _ in rules[name])}" for name in names]
    return "\n".join(lines), texts["root"]
