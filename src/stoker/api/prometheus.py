from stoker.api.metrics.exporter import Exporter as Exporter
