"""The rules in deploy/alerts.yaml pass promtool's tests, and name only what is exported."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.kv_transfer import SECRET, nixl_flags
from tests.support.metrics import Scrape
from tests.support.server import Server, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
GROUPS = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
TARGET_LABELS = {"job", "instance"}  # Prometheus adds these, and the metric `up`.

_MATCHER = re.compile(r'(\w+)[=!~]+"([^"]*)"')
_GROUPING = re.compile(r"\b(?:by|on) \(([^)]*)\)")
# A name that is not a function's, a duration's unit or an operator, and its label matchers.
_SELECTOR = re.compile(r"\b(?!(?:and|or|unless|sum|up)\b)([a-z][\w:]*)(?![\w:(])(?:\{([^}]*)\})?")


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_promtool_accepts_the_rules_and_their_tests():
    subprocess.run(["promtool", "check", "rules", DEPLOY / "alerts.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", DEPLOY / "alerts_test.yaml"], check=True)


def test_every_rule_has_a_test():
    tests = yaml.safe_load((DEPLOY / "alerts_test.yaml").read_text())["tests"]
    tested = {case["alertname"] for test in tests for case in test["alert_rule_test"]}
    assert tested == {rule["alert"] for rule in RULES}


@pytest.fixture(scope="module")
def scrape(tiny, tmp_path_factory):
    """The metrics of a server that has every feature which a rule watches."""
    directory = tmp_path_factory.mktemp("alerts")
    (directory / "keys").write_text("key\n")
    flags = "--api-key-file", directory / "keys", "--kv-store", directory / "store"
    with Server(tiny(), *flags, *nixl_flags("kv_both"), env=SECRET) as server:
        families = "stoker_store_state{", "stoker_kv_transfer_pulls_total{"
        wait_until(lambda: all(each in Scrape(server).text for each in families))
        return Scrape(server)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_a_rule_names_only_exported_metrics_labels_and_values(scrape, rule):
    selectors = _SELECTOR.findall(_GROUPING.sub("", rule["expr"]))
    named_labels = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
    named_labels.update(*(each.split(", ") for each in _GROUPING.findall(rule["expr"])))
    assert selectors
    for name, matchers in selectors:
        scrape(name)  # It fails if there is no such series.
        for label, values in _MATCHER.findall(matchers):
            for value in values.split("|"):
                scrape(name, **{label: value})
        exported = next(sample.labels for sample in scrape.samples if sample.name == name)
        assert named_labels <= TARGET_LABELS | set(exported)
