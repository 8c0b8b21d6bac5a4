"""The server's counters in Prometheus's text format."""

from collections.abc import Mapping

from paceline.serving.service import Service

MEDIA_TYPE = "text/plain; version=0.0.4"


def render(service: Service, latest: Mapping[str, object]) -> str:
    """`latest` are the metrics of the last update."""
    batcher = service.batcher
    recorder, counts = batcher.recorders[True], batcher.counts
    states = service.queue.decisions() if service.queue else {"trained": 0, "discarded": 0, "queued": 0}
    states |= {
        "recorded": recorder.closed_decisions,
        "open": recorder.open_decisions,
        "abandoned": recorder.abandoned,
    }
    families = [
        _family("version", "The policy version being served.", service.policies.version),
        _family("open_episodes", "Episodes that are open.", len(batcher.episodes.open)),
        _family("episodes_total", "Episodes that ended.", _some(counts, "finished", "expired"), "fate"),
        _family("ticks_total", "Ticks that were played.", _some(counts, "training", "evaluation"), "mode"),
        _family(
            "decisions_total",
            "Actions given in training episodes by policies that learn.",
            recorder.decisions,
        ),
        _family(
            "uploaded_total", "Steps in uploads.", _some(service.uploaded, "accepted", "stale"), "status"
        ),
        _family(
            "decisions_by_state", "Where those actions and the accepted uploads are now.", states, "state"
        ),
        _family("refusals_total", "Requests and items that were refused.", service.refusals, "code"),
    ]
    families += [
        _family(f"update_{name}", f"The last update's {name}.", value)
        for name, value in latest.items()
        if isinstance(value, int | float) and name.isidentifier() and name.isascii()
    ]
    return "".join(families)


def _some(counts: Mapping[str, int], *names: str) -> dict[str, int]:
    return {name: counts[name] for name in names}


def _family(name: str, text: str, values: Mapping[str, int] | float, label: str = "") -> str:
    name, kind = f"paceline_{name}", "counter" if name.endswith("_total") else "gauge"
    if isinstance(values, Mapping):
        samples = [f'{name}{{{label}="{key}"}} {value}' for key, value in values.items()]
    else:
        samples = [f"{name} {values}"]
    return "\n".join([f"# HELP {name} {text}", f"# TYPE {name} {kind}", *samples, ""])
