"""`vllm-up docker compose` on the real compose: the launcher goes in, and nothing else changes."""

import json
import os
import subprocess

import pytest

from rigs.docker import BASE, PREFIX, STOCK, TOOLS, sim_settings
from rigs.process import wait_for, with_mounts
from vllm_up._containers import project as projects
from vllm_up._containers.compose import OVERRIDE, rewrite_compose
from vllm_up._containers.line import UncertainError
from vllm_up._containers.rewrite import FOLDER, LAUNCHER

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]

KEY = "hush-of-the-second-file"
LLM = {"image": STOCK, "network_mode": "none", "command": "org/model"}
DB = {"image": BASE, "network_mode": "none", "command": "sleep 600", "stop_grace_period": "0s"}
PROD = {"environment": {"VLLM_API_KEY": KEY}}
MODULE = "python3 -m vllm.entrypoints.openai.api_server"


class Compose:
    def __init__(self, docker, sim, host):
        self.docker, self.sim, self.name = docker, sim, f"{PREFIX}-{sim.port}"
        self.env = {**host, "COMPOSE_PROJECT_NAME": self.name}

    def write(self, file="compose.yaml", **services):
        path = self.sim.folder / file
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"services": services}))

    def __call__(self, line, *, lead="docker compose", env=None, code=0, **how):
        run = self.sim.launch(*lead.split(), *line.split(), env=self.env | (env or {}), **how)
        assert run.wait(90) == code, run.output
        assert "Traceback" not in run.output
        assert KEY not in run.output
        return run

    def container(self, service="llm"):
        labels = (f"project={self.name}", f"service={service}")
        filters = (f"--filter=label=com.docker.compose.{label}" for label in labels)
        found = self.docker("ps", "--all", "--quiet", *filters)
        return self.docker.inspect(found) if found else None


@pytest.fixture
def compose(docker, sim, host):
    return Compose(docker, sim, host)


def has_launcher(container):
    return FOLDER in [mount["Destination"] for mount in container["Mounts"]]


def has_key(container):
    return f"VLLM_API_KEY={KEY}" in container["Config"]["Env"]


def only_warning(run):
    (warning,) = run.events("warning")
    return warning["message"]


def test_a_second_file_from_dot_env_keeps_its_key_and_its_port(compose, sim, docker):
    compose.write(llm={**LLM, "ports": ["8000:8000"]})
    (sim.folder / "prod.yaml").write_text(
        "services:\n  llm:\n    environment: {VLLM_API_KEY: '${KEY}'}\n"
        "    ports: !override ['127.0.0.1:8000:8000']\n"
    )
    (sim.folder / ".env").write_text(f"COMPOSE_FILE=compose.yaml:prod.yaml\nKEY={KEY}\n")

    run = compose("up --no-start")

    made = compose.container()
    assert (has_launcher(made), has_key(made), run.events("warning")) == (True, True, [])
    assert [each["HostIp"] for each in made["HostConfig"]["PortBindings"]["8000/tcp"]] == [
        "127.0.0.1"
    ]
    places = (sim.folder, docker.folder / "cache")
    found = subprocess.run(["grep", "-rlF", KEY, *places], capture_output=True, text=True)
    assert found.stdout.split() == [str(sim.folder / ".env")]


@pytest.mark.parametrize(
    ("first", "second", "settings", "options"),
    [
        (
            "a.yaml",
            "b.yaml",
            "COMPOSE_FILE=a.yaml,b.yaml\nCOMPOSE_PATH_SEPARATOR=,",
            "--env-file vars",
        ),
        ("sub/a.yaml", "b.yaml", "COMPOSE_FILE=sub/a.yaml:b.yaml", "--env-file=vars"),
        ("a.yaml", "b.yaml", "", "-f a.yaml --file=b.yaml"),
        ("compose.yaml", "compose.override.yml", "", ""),
        ("sub/compose.yml", "sub/compose.override.yaml", "", "--project-directory sub"),
    ],
    ids=["separator", "folders", "named", "override", "directory"],
)
def test_each_way_to_name_two_files(compose, sim, first, second, settings, options):
    compose.write(first, llm=LLM)
    compose.write(second, llm=PROD)
    (sim.folder / "vars").write_text(settings)

    compose(f"{options} create")

    assert has_launcher(made := compose.container())
    assert has_key(made)


@pytest.mark.parametrize("stem", ["compose", "docker-compose"])
def test_of_yml_and_yaml_the_one_that_compose_takes(compose, docker, sim, stem):
    for end in ("yml", "yaml"):
        compose.write(f"{stem}.{end}", llm={**LLM, "labels": {"from": end}})
    plain = json.loads(docker("compose", "config", "--format=json", cwd=sim.folder))

    compose("create")

    assert has_launcher(made := compose.container())
    assert made["Config"]["Labels"]["from"] == plain["services"]["llm"]["labels"]["from"]


def test_a_wrong_guess_of_the_files_is_never_used(compose, sim, monkeypatch):
    compose.write(llm=LLM)
    compose.write("prod.yaml", llm=PROD)
    (sim.folder / ".env").write_text("COMPOSE_FILE=compose.yaml:prod.yaml\n")
    monkeypatch.chdir(sim.folder)
    project = projects.read_project(["docker", "compose", "up"], compose.env)

    monkeypatch.setattr(projects.Project, "_guesses", lambda _self: [["compose.yaml"]])
    with pytest.raises(UncertainError, match="which files"):
        rewrite_compose(project, lambda _inside: {}, may_run=False)

    monkeypatch.setattr(projects.Project, "files_to_name", lambda _self, _whole: ["compose.yaml"])
    with pytest.raises(UncertainError, match="would change more"):
        rewrite_compose(project, lambda _inside: {}, may_run=False)


@pytest.mark.parametrize("line", ["up -d db", "up -dt 1 --no-deps db", "run --rm -T db true"])
def test_a_line_that_starts_no_vllm_just_works(compose, sim, line):
    compose.write(llm={**LLM, "image": f"127.0.0.1:{sim.port}/vllm"}, db=DB)

    run = compose(line)

    assert not run.events()
    assert not (sim.folder / OVERRIDE).exists()
    assert line.startswith("run") or compose.container("db")["State"]["Running"]


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("create llm", {}),
        ("--profile gpu create", {}),
        ("create", {"COMPOSE_PROFILES": "gpu"}),
        ("up --no-start web --pull never", {}),
    ],
    ids=["named", "option", "variable", "needed"],
)
def test_a_service_with_a_profile_gets_the_launcher(compose, line, env):
    gpu = {"profiles": ["gpu"]}
    compose.write(llm=LLM | gpu, web=DB | gpu | {"depends_on": ["llm"]}, db=DB)

    assert not compose(line, env=env).events("warning")

    assert has_launcher(compose.container())


@pytest.mark.parametrize(
    ("keys", "options"), [({}, "--pull never"), ({"pull_policy": "never"}, "")], ids=["line", "key"]
)
def test_an_image_that_is_not_to_be_pulled_is_not(compose, sim, keys, options):
    compose.write(llm={**LLM, "image": f"127.0.0.1:{sim.port}/vllm", **keys})

    run = compose(f"create {options}", code=1)

    assert "does not pull it" in only_warning(run)
    assert "connection refused" not in run.output


def test_the_platform_of_a_service_counts(compose, docker):
    own = f"linux/{docker.inspect(STOCK)['Architecture']}"
    compose.write(llm={**LLM, "platform": own}, other={**LLM, "platform": "linux/s390x"})

    compose("create llm")
    run = compose("create --pull never other", code=1)

    assert has_launcher(compose.container())
    assert "service other: there is no image" in only_warning(run)


def test_a_project_that_cannot_be_written_gets_the_launcher(compose, sim):
    compose.write("ro/compose.yaml", llm=LLM)
    mounts = ["mount --bind ro ro", "mount -o remount,bind,ro ro"]
    words = (sim.launcher, "docker", "compose", "--project-directory=ro", "create")

    run = sim.start(*with_mounts(mounts, words), env=compose.env)

    assert (run.wait(60), run.events("warning")) == (0, [])
    assert has_launcher(compose.container())
    assert os.listdir(sim.folder / "ro") == ["compose.yaml"]  # noqa: PTH208


def test_a_users_file_of_that_name_is_left_alone(compose, sim):
    compose.write(llm=LLM)
    (sim.folder / OVERRIDE).write_text("mine")

    compose("create")

    assert has_launcher(compose.container())
    assert (sim.folder / OVERRIDE).read_text() == "mine"


def test_an_entrypoint_is_copied_with_its_variables_and_never_with_a_key(compose, sim):
    def service(key):
        return {**LLM, "entrypoint": f"{MODULE} --served-model-name a$$b --api-key {key}"}

    compose.write(llm=service("${KEY}"), other=service(KEY))

    run = compose("create", env={"KEY": KEY})

    words = [*MODULE.split(), "--served-model-name", "a$b", "--api-key", KEY]
    assert compose.container()["Config"]["Entrypoint"] == [LAUNCHER, *words]
    assert compose.container("other")["Config"]["Entrypoint"] == words
    assert not has_launcher(compose.container("other"))
    assert "service other" in only_warning(run)
    assert KEY not in (sim.folder / OVERRIDE).read_text()


def test_what_a_service_has_of_its_own_stays(compose, sim):
    own = {"volumes": [f"{sim.folder}/held:/z:ro", "/a"], "shm_size": "1g"}
    compose.write(llm={**LLM, **own, "environment": {"PATH": "/a$$b:/usr/bin", "EMPTY": None}})

    assert not compose("create --up-keep context").events("warning")

    made = compose.container()
    assert {f"PATH={FOLDER}:/a$b:/usr/bin", "VLLMUP_KEEP=context"} <= set(made["Config"]["Env"])
    assert {mount["Destination"] for mount in made["Mounts"]} == {"/z", "/a", FOLDER}
    assert made["HostConfig"]["ShmSize"] == 1 << 30


def test_a_project_from_a_pipe_runs_unchanged(compose, sim):
    compose.write("piped", llm=LLM | PROD)

    with (sim.folder / "piped").open() as file:
        run = compose("-f - create --up-keep context", stdin=file)

    assert "only once" in only_warning(run)
    assert (has_key(made := compose.container()), has_launcher(made)) == (True, False)


@pytest.fixture
def dockerfile(compose, sim, docker):
    """Of a service `llm`, which only this file connects with vLLM."""
    (sim.folder / "app").mkdir()
    (path := sim.folder / "app/Dockerfile").write_text(f"# vLLM\nFROM {STOCK}\nCOPY . /app\n")
    compose.write("app/compose.yaml", llm={"build": ".", "network_mode": "none"}, db=DB)
    compose.env["COMPOSE_FILE"] = "app/compose.yaml"
    yield path
    docker.attempt("rmi", "--force", f"{compose.name}-llm")


@pytest.mark.usefixtures("dockerfile")
def test_a_service_that_is_built_keeps_its_container_with_and_without_build(compose):
    made = []
    for line in ("create", "create --build", "create"):
        assert not compose(line).events("warning")
        made.append(compose.container())

    assert has_launcher(made[0])
    assert {each["Id"] for each in made} == {made[0]["Id"]}


@pytest.mark.usefixtures("dockerfile")
def test_a_named_image_that_cannot_be_pulled_is_built_first(compose, sim, docker):
    image = f"127.0.0.1:{sim.port}/{compose.name}"
    compose.write("app/compose.yaml", llm={"image": image, "build": ".", "network_mode": "none"})
    try:
        assert not compose("create").events("warning")
        assert has_launcher(compose.container())
    finally:
        docker.attempt("rmi", "--force", image)


def test_the_launcher_is_fitted_to_the_image_that_the_line_builds(compose, dockerfile):
    compose("create")
    dockerfile.write_text(f"{dockerfile.read_text()}ENV PATH=/new:$PATH\n")

    compose("create --build")

    assert f"PATH={FOLDER}:/new:" in " ".join(compose.container()["Config"]["Env"])


def test_a_build_that_fails_gets_composes_own_error_and_replaces_nothing(compose, dockerfile):
    compose("create")
    before = compose.container()["Id"]
    dockerfile.write_text(f"{dockerfile.read_text()}COPY missing /\n")

    run = compose("create --build", code=1)

    assert "could not be built" in only_warning(run)
    assert compose.container()["Id"] == before


@pytest.mark.usefixtures("dockerfile")
@pytest.mark.parametrize(
    ("line", "code"), [("create --build db", 0), ("create --no-build", 1), ("up --up-print", 0)]
)
def test_nothing_is_built_that_the_line_would_not_build(compose, docker, line, code):
    compose(line, code=code)

    assert not docker("images", "--quiet", f"{compose.name}-llm")


@pytest.mark.parametrize(("verb", "is_rebuilt"), [("create", False), ("up --no-start", True)])
def test_a_dependency_is_rebuilt_only_where_compose_would(compose, dockerfile, verb, is_rebuilt):
    llm, web = {"build": ".", "network_mode": "none"}, {**DB, "depends_on": ["llm"]}
    compose.write("app/compose.yaml", llm=llm, web=web)
    compose("create")
    dockerfile.write_text(f"{dockerfile.read_text()}ENV NEW=1\n")

    compose(f"{verb} --build web")

    made = compose.container()
    assert (has_launcher(made), "NEW=1" in made["Config"]["Env"]) == (True, is_rebuilt)


@pytest.mark.parametrize("line", ["scale llm=1", "up --no-start --pull never"])
def test_a_line_that_overrides_the_policy_to_build_builds_nothing(compose, dockerfile, line):
    llm = {"build": ".", "network_mode": "none", "pull_policy": "build"}
    compose.write("app/compose.yaml", llm=llm)
    compose("create")
    before = compose.container()["Id"]
    dockerfile.write_text(f"{dockerfile.read_text()}ENV NEW=1\n")

    compose(line)

    assert compose.container()["Id"] == before


@pytest.mark.usefixtures("dockerfile")
def test_another_services_override_stays_out_of_a_build_context(compose, sim):
    compose.write("app/compose.yaml", llm={"build": ".", "network_mode": "none"}, embed=LLM)

    compose("create embed")

    assert has_launcher(compose.container("embed"))
    assert not (sim.folder / "app" / OVERRIDE).exists()


def test_an_image_is_built_after_the_one_that_it_is_built_from(compose, sim, docker, dockerfile):
    (sim.folder / "app/base").write_text(f"FROM {STOCK}\nENV BASE=1\n")
    dockerfile.write_text(f"# vLLM\nFROM {compose.name}-base\n")
    base = {**DB, "image": f"{compose.name}-base", "pull_policy": "never", "entrypoint": "env"}
    llm = {"build": ".", "network_mode": "none", "depends_on": ["base"]}
    compose.write(
        "app/compose.yaml", llm=llm, base={**base, "build": {"context": ".", "dockerfile": "base"}}
    )
    try:
        assert not compose("create --build").events("warning")
        assert has_launcher(compose.container())
    finally:
        docker.attempt("rmi", "--force", base["image"])


@pytest.mark.usefixtures("dockerfile")
def test_a_service_that_is_built_with_no_cache_is_always_left_as_it_is(compose):
    build = {"context": ".", "no_cache": True}
    compose.write("app/compose.yaml", llm={"build": build, "network_mode": "none"})
    assert "no cache" in only_warning(compose("create --build"))
    before = compose.container()["Id"]

    assert "no cache" in only_warning(compose("create"))

    assert compose.container()["Id"] == before


def test_a_line_leaves_alone_the_override_of_a_compose_that_still_runs(compose, sim):
    compose.write("a.yaml", vllm={**DB, "image": STOCK, "entrypoint": "env"})
    compose.write("b.yaml", llm=LLM)
    running = sim.launch("docker", "compose", "-f", "a.yaml", "up", env=compose.env)
    wait_for(lambda: (made := compose.container("vllm")) and made["State"]["Running"], 60)
    held = (sim.folder / OVERRIDE).read_text()

    compose("-f b.yaml create")

    assert has_launcher(compose.container())
    assert (sim.folder / OVERRIDE).read_text() == held
    running.end()


def test_a_project_with_a_mistake_gets_composes_own_error(compose):
    compose.write(llm={**LLM, **PROD, "no_such_key": 1})

    run = compose("up", code=1)

    assert "runs unchanged" in only_warning(run)
    assert "no_such_key" in run.stderr


@pytest.mark.parametrize("lead", ["docker-compose", "env A=1 docker --log-level error compose"])
def test_other_spellings_of_compose(compose, lead):
    compose.write(llm=LLM)

    compose("create", lead=lead, env={"PATH": f"{compose.env['PATH']}:{TOOLS}"})

    assert has_launcher(compose.container())


def test_compose_run_serves_behind_the_launcher(compose, sim, docker):
    sim.install()
    env, volumes = sim_settings(sim)
    compose.write(llm={**LLM, "network_mode": "host", "environment": env, "volumes": volumes})

    run = compose(f"run -dT -e A=1 llm org/model --port {sim.port} --up-attempts 1")

    assert wait_for(lambda: docker.events(run.stdout.strip(), "ready"), 60, 0.3)


def test_an_observed_service_keeps_its_shared_memory(compose):
    compose.write(llm=LLM)

    compose("up --no-start --up-observe")

    made = compose.container()
    assert (has_launcher(made), made["HostConfig"]["ShmSize"]) == (True, 64 << 20)


def test_a_service_with_its_own_launcher_is_not_taken_for_observed(compose, sim):
    compose.write(llm={**LLM, "volumes": [f"{sim.folder}/bin:{FOLDER}:ro"]})

    assert "VLLMUP_OBSERVE" in only_warning(compose("up --no-start --up-observe"))
