"""A server's /metrics, as the Prometheus client library parses it."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """One reading of /metrics. Call it with a sample's name and labels to get the value."""

    def __init__(self, server):
        self.text = server.get("/metrics").text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """Sum the series that have these labels.

        It fails if there is none, so that a misspelt name, label or value does not read as 0.
        """
        values = self._values(name, labels)
        exported = [sample.labels for sample in self.samples if sample.name == name]
        assert values, f"No series of {name} has the labels {labels}. It has: {exported}"
        return sum(values)

    def since(self, before):
        """Return a function like this scrape, which gives the growth since an earlier one.

        The earlier scrape may lack the series, as an HTTP metric appears with its first request.
        """
        return lambda name, **labels: self(name, **labels) - sum(before._values(name, labels))

    def _values(self, name, labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
