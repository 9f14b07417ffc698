"""Reads the launcher's metrics, and finds Prometheus' programs."""

import os
import shutil

from prometheus_client.parser import text_string_to_metric_families

from rigs.installs import ROOT
from rigs.process import get, unavailable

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
