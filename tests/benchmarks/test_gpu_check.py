"""`make gpu-check`, and the replay of a real draft model's record."""

import subprocess
import sys

import psutil
import pytest
from devices import HAS_GPU
from support import ROOT, VOCABULARY, eager, eventually

from benchmarks import acceptance, gpu_check


def scripted(monkeypatch, **scripts):
    monkeypatch.setattr(gpu_check, "_DRIVER", ROOT / scripts.pop("driver", "absent"))
    monkeypatch.setattr(gpu_check, "_DESCRIBE_GPU", scripts.pop("gpu", ""))
    monkeypatch.setattr(gpu_check, "command_for", lambda p, _: [sys.executable, "-c", scripts[p]])


def test_a_part_that_hangs_is_ended_with_its_children_and_the_rest_goes_on(monkeypatch, tmp_path):
    hang = "import subprocess as s; print('child', (p := s.Popen(['sleep', '99'])).pid); p.wait()"
    scripted(monkeypatch, tests=hang, small=f"print({str(ROOT / 'x')!r})", large="raise Exception")
    monkeypatch.setitem(gpu_check.LIMITS_S, "tests", 3)
    report = tmp_path / "report.md"
    assert gpu_check.main(["--report", str(report)]) == 1
    text = report.read_text()
    for expected in ("tests: RAN OUT OF TIME", "small: passed", "large: FAILED", "\n./x\n"):
        assert expected in text
    child = int(text.partition("child ")[2].split()[0])
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie")


@pytest.mark.parametrize(
    ("gpu", "label", "status"),
    [("", "speed", 0), ("", "Replies that differ", 1), ("print('80 GB')", "speed", 1)],
)
def test_only_a_cpu_excuses_a_missed_floor(monkeypatch, tmp_path, gpu, label, status):
    scripted(monkeypatch, gpu=gpu, small=f"raise SystemExit('missed its floor: {label}')")
    assert gpu_check.main(["small", "--report", str(tmp_path / "report.md")]) == status


def test_a_gpu_that_torch_cannot_use_fails_it_and_the_report_says_why(monkeypatch, tmp_path):
    scripted(monkeypatch, gpu="raise RuntimeError('the driver is too old')", driver=".", small="")
    report = tmp_path / "report.md"
    assert gpu_check.main(["small", "--report", str(report)]) == 1
    assert "the driver is too old" in report.read_text()


def test_a_small_gpu_skips_the_large_shape(monkeypatch, tmp_path):
    scripted(monkeypatch, gpu="print('24 GB')", large="raise Exception")
    report = tmp_path / "report.md"
    assert gpu_check.main(["large", "--report", str(report)]) == 0
    assert "large: skipped" in report.read_text()


def test_its_limits_come_to_less_than_eight_minutes():
    assert sum(gpu_check.LIMITS_S.values()) + 15 <= 8 * 60


def test_the_replay_accepts_just_what_the_real_draft_model_got_right(tiny):
    recorded, options = acceptance.read()[0], {"temperature": 0, "max_tokens": 60}
    reply = eager(tiny).generate([1], **options).token_ids
    drafter = acceptance.ReplayDrafter(tiny.model, {(1,): (reply, recorded)})
    at = 0
    for step in eager(tiny, drafter, chain=1).generate([1], trace=True, **options).trace:
        if step.draft:
            assert (len(step.kept) == 2) == (recorded.ranks[at] == 0)
        at += len(step.kept)
    assert 0 < recorded.ranks[:60].count(0) < 60
    assert max(recorded.guesses(0, VOCABULARY - 1, VOCABULARY)[0]) < VOCABULARY


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="it would run at full size")
def test_it_passes_on_a_cpu(tmp_path):
    report = tmp_path / "report.md"
    done = subprocess.run(["make", "gpu-check", f"ARGS=--report {report}"], cwd=ROOT)
    assert (done.returncode, report.read_text().count(": passed in")) == (0, 3), report.read_text()
