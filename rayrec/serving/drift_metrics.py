"""The figures of `rayrec drift` for a server's recent rows, as Prometheus gauges."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily

from rayrec.profiles.comparison import FeatureDrift
from rayrec.serving.service import Service

_OF_MODELS = {
    "rows": "Recent rows that are compared with the model's profile.",
    "detected": "1 if any feature or score has drifted.",
}
_OF_FEATURES = {
    "flagged": "1 if the feature or score has drifted.",
    "missing_share": "The share of recent rows without a value.",
    "expected_missing_share": "The share of rows without a value in the profile.",
    "unseen_share": "The share of recent ids that training did not see.",
    "expected_unseen_share": "The share of unseen ids in rows like those of training.",
    "typical_size": "The median size of recent numbers.",
    "expected_typical_size": "The median size of the numbers in the profile.",
    "shift": "The largest share of the values that has moved.",
}


def drift_metrics(service: Service) -> Iterator[GaugeMetricFamily]:
    """The gauges of the model and of any ranker. A model without a profile has none."""
    gauges = {
        name: GaugeMetricFamily(f"rayrec_drift_{name}", meaning, labels=labels)
        for meanings, labels in ((_OF_MODELS, ["role"]), (_OF_FEATURES, ["role", "feature", "kind"]))
        for name, meaning in meanings.items()
    }
    for role, window in (("model", service.window), ("ranker", service.ranker_window)):
        if window is None:
            continue
        figures = window.figures()
        gauges["rows"].add_metric([role], figures["rows"])
        gauges["detected"].add_metric([role], figures["drifted"])
        for feature, entry in (*figures["features"].items(), *figures["scores"].items()):
            for name, value in _values_of(entry):
                gauges[name].add_metric([role, feature, entry["kind"]], value)
    return (gauge for gauge in gauges.values() if gauge.samples)


def _values_of(entry: FeatureDrift) -> Iterator[tuple[str, float]]:
    yield "flagged", bool(entry["flags"])
    changes = {"missing_share": entry["missing"], "unseen_share": entry["unseen"], "typical_size": entry["typical"]}
    for name, change in changes.items():
        if change:
            yield name, change["now"]
            yield f"expected_{name}", change["expected"]
    if entry["shift"] is not None:
        yield "shift", entry["shift"]
