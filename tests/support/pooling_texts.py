"""Texts to embed and classify: ordinary ones, and those that tokenizers treat specially."""

PASSAGES = [
    "How many people live in Berlin?",
    "Berlin has a population of 3.5 million registered inhabitants in an area of 891 square km.",
    "Ada Lovelace met Charles Babbage in London, and wrote about his Analytical Engine in 1843.",
    "The film is a joy from start to finish, although the second act drags a little.",
    "A steam engine turns heat into work. The stoker shovels coal into the firebox, the boiler "
    "raises steam, and the pistons drive the wheels through connecting rods.",
    "def add(a, b):\n    return a + b  # TODO: handle None",
    "refund",
]
OTHER_SCRIPTS = [
    "Москва является столицей России.",
    "東京は日本の首都です。北京是中国的首都。",
    "القاهرة هي عاصمة مصر",
    "नई दिल्ली भारत की राजधानी है",
    "서울은 한국의 수도입니다 กรุงเทพ Αθήνα",
    "Crème brûlée, İstanbul, Straße, ﬁne ½ e\u0301 👩‍👩‍👧 🚂",
]
EMPTY_LOOKING = ["", " ", "\n\t\r\n", "\u200b\ufeff", "\u00a0\u3000", "\x00"]
SPECIAL_TOKENS = ["a [SEP] b [PAD] c [MASK]", "a </s> b <pad> c <pad> d <mask>"]
# Around and past the limits of 128, 256, 384 and 512 tokens.
LONG = ["the " * 126, "the " * 254, "the " * 510, " ".join(PASSAGES) * 8, "x" * 3000]
TEXTS = PASSAGES + OTHER_SCRIPTS + EMPTY_LOOKING + SPECIAL_TOKENS + LONG
