"""Builds the stand-in device, and runs on_device.py in a process that has it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from versions import after_paddle_3_0

HERE = Path(__file__).parent


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the device needs Linux and g++"
)
@after_paddle_3_0("has another interface for devices")
def test_every_entry_point_works_on_a_device(tmp_path):
    root = Path(paddle.__file__).parent
    build = ["g++", "-std=c++17", "-O1", "-fPIC", "-shared", HERE / "walled_device.cc"]
    build += ["-I", root / "include", "-L", root / "libs", f"-Wl,-rpath,{root / 'libs'}"]
    subprocess.run([*build, "-lphi", "-lphi_core", "-lcommon", "-o", tmp_path / "a.so"], check=True)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n0", HERE / "on_device.py"],
        env=os.environ | {"CUSTOM_DEVICE_ROOT": str(tmp_path), "FLAGS_use_stride_kernel": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-3000:]
