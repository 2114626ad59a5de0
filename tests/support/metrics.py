"""A server's /metrics, as the Prometheus client library reads it."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, server):
        self.text = server.get("/metrics").text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        named = [sample for sample in self.samples if sample.name == name]
        assert named or name.startswith("http_"), f"{name} is not exported"
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def since(self, before):
        return lambda name, **labels: self(name, **labels) - before(name, **labels)
