"""Reads the launcher's metrics, as a test and by a real Prometheus."""

import os
import shutil

from prometheus_client.parser import text_string_to_metric_families

from rigs.installs import ROOT
from rigs.process import fetch, get, unavailable

# Where scripts/setup unpacks them.
PROGRAMS = ROOT / ".cache/prometheus/usr/bin"


def program(name):
    found = shutil.which(name, path=f"{PROGRAMS}:{os.environ['PATH']}")
    return found or unavailable(f"needs {name}, which `scripts/setup dev` fetches")


def samples_in(text):
    """Each value, by its metric's name and its labels' values."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(port):
    return samples_in(get(port, "/metrics")[1])


def firing(port):
    """The labels of each alert that the Prometheus on this port has firing, by its name."""
    if get(port, "/-/ready")[0] != 200:
        return {}
    alerts = fetch(port, "/api/v1/alerts")["data"]["alerts"]
    return {it["labels"]["alertname"]: it["labels"] for it in alerts if it["state"] == "firing"}
