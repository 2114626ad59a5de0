"""Adapters in `stoker run-batch`."""

import pytest

from tests.batch.batches import request_line, results, run, texts


@pytest.mark.full
def test_a_resumed_batch_repeats_only_the_lines_whose_adapter_has_changed(tiny, adapters, tmp_path):
    def run_with(first, second):
        flags = ["--enable-lora", "--lora-modules", f"a={first}", f"b={second}"]
        status, log = run(tiny(), tmp_path, *flags, "--served-model-name", "m")
        assert status == 0, log
        return texts(tmp_path / "out"), log

    body = {"prompt": "fire", "temperature": 0, "max_tokens": 20, "ignore_eos": True}
    lines = [request_line(model, model=model, **body) for model in "mab"]
    (tmp_path / "in").write_text("\n".join(lines))

    (base, first, second), _ = run_with(adapters[0], adapters[1])
    resumed, log = run_with(adapters[0], adapters[0])

    assert len({base, first, second}) == 3
    assert resumed == [base, first, first]
    assert "2 of 3 lines were done before" in log
    assert [each["response"]["body"]["model"] for each in results(tmp_path / "out")] == list("mab")
