"""The alert rules and the PodMonitor, held to the metrics and the manifests."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from rigs.cluster import MANIFESTS
from rigs.installs import ROOT
from rigs.prometheus import program
from vllm_up._serve.metrics import metrics_text
from vllm_up._serve.status import LastEnd, NotDone, Status

RULES, CASES = ROOT / "deploy/prometheus/alerts.yaml", Path(__file__).with_name("alerts.yaml")
EVERY_METRIC = metrics_text(
    Status(
        model='a "b"\n\\',
        context_tokens=1,
        cache_tokens=2,
        losses=["--max-model-len"],
        not_done=[NotDone("end", "")] * 2,
        last_death=LastEnd("hang", 1.5),
    )
)


def promtool(*words, text=None):
    done = subprocess.run([program("promtool"), *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def names(pattern, text):
    return set(re.findall(pattern, text))


def test_each_alert_fires_when_it_should_and_no_sooner():
    promtool("test", "rules", CASES)

    assert names(r"alertname: (\w+)", CASES.read_text()) == names(
        r"alert: (\w+)", RULES.read_text()
    )


def test_prometheus_accepts_the_metrics_and_the_config():
    promtool("check", "metrics", text=EVERY_METRIC)
    promtool("check", "config", RULES.with_name("prometheus.yaml"))


def test_the_rules_and_the_manual_name_the_metrics_that_there_are():
    metrics = names(r"vllm_up_\w+", EVERY_METRIC)
    manual = (ROOT / "docs/monitoring.md").read_text()

    assert names(r"vllm_up_\w+", RULES.read_text()) <= metrics
    assert names(r"vllm_up_\w+", manual) == metrics
    assert names(r"VllmUp\w+", manual) == names(r"alert: (\w+)", RULES.read_text())


@pytest.mark.parametrize("file", ["deployment.yaml", "stock-image.yaml", "two-nodes.yaml"])
def test_the_pod_monitor_finds_the_status_port(file):
    monitor = yaml.safe_load(RULES.with_name("pod-monitor.yaml").read_text())["spec"]
    *_, workload = yaml.safe_load_all((MANIFESTS / file).read_text())
    pod = workload["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    (selector,), (endpoint,) = (
        monitor["selector"]["matchExpressions"],
        monitor["podMetricsEndpoints"],
    )

    ports = {port["name"]: str(port["containerPort"]) for port in container["ports"]}

    assert pod["metadata"]["labels"][selector["key"]] in selector["values"]
    assert {"name": "VLLMUP_STATUS_PORT", "value": ports[endpoint["port"]]} in container["env"]
