"""Progress bars and signals, in a subprocess whose standard error is a pseudo-terminal."""

import os
import signal
import subprocess
import sys
import time

import pytest

import chaoscast as cc

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pseudo-terminal")

FORECAST = "forecast model.nc --history history.nc --steps 2000000 -o out.npy"
SIMULATE = "simulate --steps 50000 --scheme finite-difference --trajectories 32 -o out.nc"
FIT = "fit history.nc --effort 3 --size 6000 -o out.nc"
PROGRESS_LABELS = {FORECAST: b"Forecasting", SIMULATE: b"Simulating", FIT: b"Choosing settings"}
INPUT_FILES = ["history.nc", "model.nc"]


@pytest.fixture
def start_command(ks, shared_model, tmp_path):
    """Return the process and the terminal's master side, once the progress bar is visible."""
    shared_model.save(tmp_path / "model.nc")
    cc.save_data(ks[2, :100], tmp_path / "history.nc")
    processes = []

    def start_process(command_line, hangup_handler=signal.SIG_DFL):
        def reset_signals():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.signal(signal.SIGHUP, hangup_handler)

        master_fd, slave_fd = os.openpty()
        process = subprocess.Popen(
            [sys.executable, "-m", "chaoscast", *command_line.split()],
            cwd=tmp_path,
            stderr=slave_fd,
            env=os.environ | {"TERM": "xterm"},
            preexec_fn=reset_signals,
        )
        processes.append(process)
        os.close(slave_fd)
        output = b""
        while PROGRESS_LABELS[command_line] not in output:
            output += os.read(master_fd, 4096)
        time.sleep(0.3)
        return process, master_fd

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("command_line", PROGRESS_LABELS, ids=lambda line: line.split()[0])
def test_a_signal_exits_promptly_with_no_partial_file(
    start_command, tmp_path, command_line, signal_name
):
    process, master_fd = start_command(command_line)
    process.send_signal(signal.Signals[signal_name])
    assert process.wait(10) == 128 + signal.Signals[signal_name]
    assert b"Traceback" not in os.read(master_fd, 65536)
    assert list_files(tmp_path) == INPUT_FILES


def test_closing_the_terminal_leaves_no_partial_file(start_command, tmp_path):
    process, master_fd = start_command(FORECAST)
    assert list_files(tmp_path) != INPUT_FILES
    os.close(master_fd)
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGHUP)
    assert process.wait(10) == 128 + signal.SIGHUP
    assert list_files(tmp_path) == INPUT_FILES


def test_sighup_stays_ignored_under_nohup(start_command):
    process, _ = start_command(FORECAST, signal.SIG_IGN)
    process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.terminate()
    assert process.wait(10) == 128 + signal.SIGTERM
