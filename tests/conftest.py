import os
import signal
import tempfile
from functools import partial
from itertools import count
from types import SimpleNamespace

import interpreter
import pytest
from hypothesis import HealthCheck, settings
from stores import serving_hub
from support import GPT2, SMOL, FreeRows, save_tiny

from forerun.api.loading import load_target
from forerun.backends import choice
from forerun.cli import main
from forerun.engine.drafter_runner import DrafterRunner
from forerun.engine.planner.planner import Planner

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_HOME = (
    tempfile.TemporaryDirectory()
)  # so that no test meets the heads that a developer has trained
os.environ["FORERUN_HOME"] = _HOME.name

interpreter.switch_on_without_a_gpu()
choice._GPU_DRIVERS = ()  # a test gets a GPU only if it asks for one


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """In the interpreter a self-check takes longer than most tests, so few run one."""
    if item.get_closest_marker("gpu") and os.environ.get("TRITON_INTERPRET") == "1":
        from forerun.backends.triton import model, self_check

        interpreter.speed_up()
        self_check._TOKENS = 70
        wanted = item.get_closest_marker("self_check")
        for name in ("self_check", "check_hidden_states"):
            setattr(model, name, getattr(self_check, name) if wanted else lambda *arguments: 0.0)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load_target(tiny_folder)


@pytest.fixture(scope="session")
def gpt2():
    return load_target(GPT2)


@pytest.fixture(scope="session")
def smol():
    return load_target(SMOL)


@pytest.fixture(autouse=True)
def drafter_errors_fail(request, monkeypatch):
    """The engine goes on without a drafter that raises, and the text stays right, so a test would
    pass with a broken one. Tests of that fallback have the mark `drafter_fallback`."""
    errors = []

    def fail(runner, index, contexts, error):
        errors.append(error)
        raise error

    if not request.node.get_closest_marker("drafter_fallback"):
        monkeypatch.setattr(DrafterRunner, "_fall_back", fail)
    yield
    if errors:  # the request may have been over already, with nobody left to tell
        raise errors[0]


@pytest.fixture
def always_drafting(monkeypatch):
    """Left to itself the planner times the machine, and on a busy one may rightly draft nothing."""
    planner = partial(Planner, costs=FreeRows(8), clock=lambda: 0.0)
    monkeypatch.setattr("forerun.api.loading.Planner", planner)


@pytest.fixture
def steady_clock(monkeypatch):
    """Training's time passes with work done, so a budget buys as many steps on a slow machine."""
    clock = SimpleNamespace(monotonic=count(0, 0.01).__next__)
    monkeypatch.setattr("forerun.training.run.time", clock)


@pytest.fixture
def own_hub(monkeypatch):
    """A hub of our own, for this process."""
    with serving_hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield server


@pytest.fixture
def home(own_hub, monkeypatch, tmp_path):
    """A home with no models, with the hub's cache in hub/. Tiny models may draft here."""
    monkeypatch.setenv("HOME", str(folder := tmp_path / "home"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr("forerun.formats.ollama.SERVICE_STORE", folder / "service")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr("forerun.api.siblings.MIN_PARAMETERS", 15_000)
    return folder


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in this process; returns its status, output and error output."""

    def run_command(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        capsys.readouterr()
        with (tmp_path / "stdin").open() as file:
            monkeypatch.setattr("sys.stdin", file)
            status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def refused(run):
    """Runs a command that must fail with one line, and returns that line."""

    def run_refused(*arguments, **options):
        status, out, err = run(*arguments, **options)
        errors = [line for line in err.splitlines() if "back end:" not in line]
        assert (status, out, len(errors)) == (2, "", 1), err
        assert errors[0].startswith("error: ")
        return errors[0]

    return run_refused
