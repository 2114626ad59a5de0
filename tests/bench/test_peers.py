"""benchmarks/peers.py, which compares servers with each other and with the machine's limits."""

import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from tests.bench import mock_server
from tests.bench.mock_server import MockServer, Response, complete, token, usage

# The script is run by its path, and imports its siblings by their bare names.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import peers
    from limits import PRECISIONS, Machine, Shape, measure_machine, step_seconds, throughput_limit
    from measure import Trial, measure
    from results import Measurement, Results, WorkloadResults, load, save
    from table import format_ratios, markdown
    from workloads import SAMPLING, WORKLOADS, Workload

MOCK = shlex.join([sys.executable, mock_server.__file__]) + " {port}"
ZEN_4 = Machine("Zen 4", 2, bandwidth=55e9, float32=204e9, bfloat16=407e9, int8=792e9)
SMOLLM2_360M = {
    "num_hidden_layers": 32,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49152,
}
# 2 * 4 * (8 + 4 + 15) = 216 weights in the layers, 40 in the head, and 16 bytes of cache a token.
TOY = Shape(layers=2, hidden=4, mlp=5, queries=4, keys=2, vocab=10)
SLOW_MEMORY = Machine("", 1, bandwidth=1, float32=1e9, bfloat16=1e9, int8=1e9)
SLOW_CORES = Machine("", 1, bandwidth=1e9, float32=1, bfloat16=2, int8=8)
ONE = Workload(requests=1, concurrency=1, prompt=4, output=3)


def shape_of(config: dict[str, int]) -> Shape:
    Path("config.json").write_text(json.dumps(config))
    return Shape.read(Path("config.json"))


def results_of(scores: dict[str, Measurement], precision: str = "bfloat16") -> Results:
    contests = {"long": WorkloadResults(WORKLOADS["long"], 400, scores)}
    return Results(model="maker/tiny", precision=precision, machine=ZEN_4, workloads=contests)


def compare(*flags: str) -> int:
    return peers.main(["--model", ".", "--output", "out", *flags])


@pytest.fixture
def mocked(monkeypatch: pytest.MonkeyPatch) -> None:
    shape_of(SMOLLM2_360M)
    monkeypatch.setattr(peers, "measure_machine", lambda: ZEN_4)
    monkeypatch.setattr(peers, "stoker_command", lambda *_: MOCK)


def test_the_weights_are_counted_from_the_config() -> None:
    shape = shape_of(SMOLLM2_360M)
    wide = shape_of({**SMOLLM2_360M, "head_dim": 128})

    norms = (2 * 32 + 1) * 960
    assert shape.layer_weights() + shape.head_weights + norms == 361_821_120
    assert (wide.queries, wide.keys) == (15 * 128, 5 * 128)


@pytest.mark.parametrize(
    ("precision", "weight_bytes"), [("bfloat16", 512), ("w8a8", 256), ("w4a8", 121.5 + 40)]
)
def test_a_step_reads_the_weights_once_and_each_cache(precision: str, weight_bytes: float) -> None:
    seconds = step_seconds(SLOW_MEMORY, TOY, PRECISIONS[precision], rows=3, cached=9, new=1)

    assert seconds == weight_bytes + 3 * 10 * 16


@pytest.mark.parametrize(("precision", "peak"), [("bfloat16", 2), ("w8a8", 8), ("w4a8", 8)])
def test_only_the_matmuls_gain_from_integers(precision: str, peak: int) -> None:
    seconds = step_seconds(SLOW_CORES, TOY, PRECISIONS[precision], rows=2, cached=5, new=3)

    # In the last layer, two of the three tokens need only the 16 weights of keys and values.
    matmul, attention = 2 * (4 * 108 + 2 * 16 + 40), (6 + 7 + 8 + 8) * 16
    assert seconds == 2 * (matmul / peak + attention / 2)


def test_a_step_reads_a_prefix_once_and_only_the_experts_that_it_needs() -> None:
    shape = TOY._replace(experts=4, experts_per_token=2)
    bfloat16 = PRECISIONS["bfloat16"]

    seconds = step_seconds(SLOW_MEMORY, shape, bfloat16, rows=2, cached=0, new=1, prefix=50)

    assert seconds == 2 * (2 * 4 * (8 + 4 + 3 * 15) + 40) + (50 + 2) * 16


def test_the_limit_adds_up_every_step_of_every_wave() -> None:
    workload = Workload(requests=3, concurrency=2, prompt=4, output=2)

    limit = throughput_limit(SLOW_MEMORY, TOY, PRECISIONS["bfloat16"], workload)

    assert limit == 3 * 2 / (4 * 512 + 3 * (4 + 5) * 16)


# A prompt skips one layer in 32, and is half of the time in `batch`.
@pytest.mark.parametrize(
    ("name", "rough"), [("single", 76), ("batch", 290 * 64 / 63), ("long", 460 * 32 / 31)]
)
def test_the_limits_agree_with_an_independent_estimate(name: str, rough: float) -> None:
    limit = throughput_limit(ZEN_4, shape_of(SMOLLM2_360M), PRECISIONS["bfloat16"], WORKLOADS[name])

    assert limit == pytest.approx(rough, rel=0.03)


@pytest.mark.full
def test_the_probe_gives_figures_that_a_core_could_reach() -> None:
    machine = measure_machine()

    # Wide, for a busy machine. A loop that the compiler removed would be far above them.
    assert 1e7 < machine.bandwidth / machine.cores < 3e11
    for peak in (machine.float32, machine.bfloat16, machine.int8):
        assert 1e8 < peak / machine.cores < 3e12


def test_the_table_sets_stoker_against_the_limit_and_the_best_peer_in_each_column() -> None:
    def score(rates: list[float], first: float, each: float, start: float, mib: int) -> Measurement:
        times = {"first_token_seconds": first, "token_seconds": each, "start_seconds": start}
        return Measurement(rates=rates, memory_bytes=mib << 20, **times)

    scores = {
        "Stoker": score([90, 300, 100], 0.5, 0.02, 3, 900),
        "a": score([80], 2, 0.025, 30, 6000),
        "b": score([50], 1, 0.04, 1.5, 600),
    }

    assert markdown([results_of(scores)]).splitlines()[4:9] == [
        "| long (total tokens) | Stoker | 100.0 | 90.0 to 300.0 | 25% | 500 | 20.0 | 3.0 | 900 |",
        "|  | a | 80.0 | - | 20% | 2,000 | 25.0 | 30.0 | 6,000 |",
        "|  | b | 50.0 | - | 12% | 1,000 | 40.0 | 1.5 | 600 |",
        "|  | *The limit* | 400.0 |  |  |  |  |  |  |",
        "|  | **Stoker / best peer** | 1.25 |  |  | 0.50 | 0.80 | 2.00 | 1.50 |",
    ]


@pytest.mark.parametrize(
    ("own", "others", "ratio"),
    [
        (Measurement(rates=[90]), [Measurement(rate_bound=30)], "≥ 3.00"),
        (Measurement(rates=[90]), [Measurement(rate_bound=30), Measurement(rates=[45])], "2.00"),
        (Measurement(rates=[90]), [Measurement(error="Died."), Measurement(rates=[45])], "2.00 †"),
        (Measurement(rates=[90]), [Measurement(error="Died.")], "-"),
        (Measurement(rate_bound=30), [Measurement(rates=[60])], "≤ 0.50"),
        (Measurement(rate_bound=30), [Measurement(rate_bound=30)], "-"),
        (Measurement(error="Died."), [Measurement(rates=[60])], "-"),
    ],
)
def test_a_ratio_claims_no_more_than_is_known(
    own: Measurement, others: list[Measurement], ratio: str
) -> None:
    scores = {"Stoker": own} | {f"peer {index}": score for index, score in enumerate(others)}

    assert format_ratios(scores)[0] == ratio


def test_stoker_is_run_by_this_interpreter_at_the_precision_asked_for() -> None:
    plain = peers.parse([]).servers
    tuned = peers.parse(["--precision", "w4a8", "--stoker-flags=--enforce-eager"]).servers

    start = [sys.executable, "-m", "stoker", "serve", peers.MODEL, "--device", "cpu"]
    assert list(plain) == ["Stoker"]
    assert shlex.split(plain["Stoker"]) == [*start, "--host", "127.0.0.1", "--port", "{port}"]
    assert tuned["Stoker"].endswith("--quantization w4a8 --port {port} --enforce-eager")


@pytest.mark.parametrize(
    "flags",
    [
        "--peer a=serve",
        "--peer Stoker={port}",
        "--time-limit 0",
        "--workloads short",
        "--peer a@short={port}",
        "--peer a@edit={port} --peer a@long,edit={port}",
    ],
)
def test_bad_flags_are_refused(flags: str) -> None:
    with pytest.raises(SystemExit, match="2"):
        peers.parse(flags.split())


def test_prompts_are_fresh_ids_after_one_warm_up(server: MockServer) -> None:
    score = measure(f"{server.url}/v1/", Trial(WORKLOADS["long"], 1000, 2, 60, "seed"))

    prompts = [tuple(body["prompt"]) for body in server.bodies]
    assert len(score.rates) == 2
    assert (score.start_seconds, score.memory_bytes) == (None, None)
    assert [len(prompt) for prompt in prompts] == [32] + [4096] * 8
    assert len({prompt[:16] for prompt in prompts}) == 9
    assert all(256 <= token < 1000 for prompt in prompts for token in prompt)
    assert server.bodies[-1].items() >= {**SAMPLING, "max_tokens": 10}.items()
    assert {request.path for request in server.received} == {"/v1/completions"}


def test_a_prefix_is_sent_once_to_every_slot_and_then_starts_every_prompt(
    server: MockServer,
) -> None:
    measure(server.url, Trial(WORKLOADS["prefix"], 1000, 2, 60, "seed"))

    assert [body.get("n") for body in server.bodies] == [16] + [None] * 32
    assert len({tuple(body["prompt"][:4096]) for body in server.bodies}) == 1
    assert len({tuple(body["prompt"][4096:]) for body in server.bodies}) == 33


@pytest.mark.parametrize("name", ["edit", "schema"])
def test_an_agents_requests_all_differ_and_only_their_decoding_is_timed(
    server: MockServer, name: str
) -> None:
    reply = Response([0.15, token(), 0.01, token(finish="stop"), usage(4, 101)])
    server.play(*[reply] * 7)

    score = measure(server.url, Trial(WORKLOADS[name], 1000, 2, 60, "seed"))

    assert max(score.rates) > 100 / 0.15
    assert len({body["messages"][0]["content"] for body in server.bodies}) == 7
    assert ("response_format" in server.bodies[-1]) == (name == "schema")


def test_the_first_token_is_timed_apart_from_the_rest(server: MockServer) -> None:
    paced = Response([0.4, token(), 0.1, token(), 0.1, token(finish="length"), usage(4, 3)])
    server.play(complete({"prompt": [0] * 32, "max_tokens": 8}), paced)

    score = measure(server.url, Trial(ONE, 1000, 1, 60, "seed"))

    assert score.first_token_seconds >= 0.4
    assert 0 < score.token_seconds < 0.4
    assert score.rate <= 3 / 0.6


def test_a_time_out_bounds_the_throughput(server: MockServer) -> None:
    server.play(complete({"prompt": [0] * 32, "max_tokens": 8}), Response([token(), 5.0]))

    assert measure(server.url, Trial(ONE, 1000, 1, 1, "seed")) == Measurement(rate_bound=3)


@pytest.mark.usefixtures("mocked")
def test_a_server_is_started_measured_and_stopped(capsys: pytest.CaptureFixture[str]) -> None:
    command = f"echo {{concurrency}} {{context}} > slots; sleep 0.3; {MOCK} & echo $! > pid; wait"

    flags = ["--peer", f"mock@batch={command}", "--peer", "mock=exit 1 # {port}"]

    assert compare(*flags, "--workloads", "batch") == 0

    batch = load(Path("out/results.json")).workloads["batch"]
    assert list(batch.by_server) == ["Stoker", "mock"]
    assert batch.limit == pytest.approx(290 * 64 / 63, rel=0.03)
    assert batch.by_server["mock"].start_seconds > 0.3
    assert batch.by_server["mock"].memory_bytes > 1 << 20
    assert capsys.readouterr().out == Path("out/table.md").read_text()
    assert Path("slots").read_text() == "16 8192\n"
    pid = int(Path("pid").read_text())
    assert all(
        p.info["status"] == "zombie" for p in psutil.process_iter(["status"]) if p.pid == pid
    )


@pytest.mark.usefixtures("mocked")
@pytest.mark.full
def test_a_server_that_does_not_do_the_work_loses_only_its_own_cell(
    capsys: pytest.CaptureFixture[str],
) -> None:
    short, dead = f"short={MOCK} short", "dead=echo no weights; exit 3 # {port}"

    assert compare("--peer", short, "--peer", dead, "--workloads", "single") == 1

    out, err = capsys.readouterr()
    scores = load(Path("out/results.json")).workloads["single"].by_server
    assert scores["Stoker"].rate > 0
    assert scores["short"] == Measurement(error="A reply has 127 tokens, not 128.")
    assert scores["dead"] == Measurement(error="The server exited with status 3.")
    assert "| short | failed |" in out
    assert "status 3.\nThe server's last output:\nno weights" in err


def test_saved_results_are_drawn_again_with_a_row_for_each_file() -> None:
    save(
        results_of({"Stoker": Measurement(rates=[300]), "a": Measurement(rate_bound=40)}),
        Path("a.json"),
    )
    save(results_of({"Stoker": Measurement(error="Died.")}, "w4a8"), Path("b.json"))

    assert peers.main(["--from", "a.json", "b.json", "--output", "out"]) == 0

    table, plot = Path("out/table.md").read_text(), Path("out/plot.svg").read_text()
    assert "| a | timed out: ≤ 40.0 | - | ≤ 10% |" in table
    for text in ("tiny in bfloat16", "tiny in w4a8", "Zen 4, 2 cores: reads 55 GB/s", "failed"):
        assert text in table
        assert text in plot
    assert "300 (75%)" in plot
    assert plot.count("limit 400") == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 2}', "format_version 2, not 1"), ("{", "Cannot read results")],
)
def test_results_in_another_format_are_refused(
    content: str, message: str, capsys: pytest.CaptureFixture[str]
) -> None:
    Path("results.json").write_text(content)

    assert peers.main(["--from", "results.json"]) == 1
    assert message in capsys.readouterr().err
