"""A scan that skips Triton's search launches the very kernel that the search would find."""

import os
import subprocess
import sys
from unittest import mock

import torch
import triton

from finitely._kernels.triton import launching, scan


def launch_both_ways():
    from benchmarks.triton_launch import stand_in_driver  # defines a kernel

    def array(address, size, dtype=torch.float32):
        x = torch.empty(size, dtype=dtype, device="meta")
        x.data_ptr = x.const_data_ptr = lambda: address
        return x

    def launched(arrays, log):
        scan.log_kinds(arrays, log)
        *how, _metadata, _enter, _exit, given_log = launches[-1][:10]
        assert given_log is log
        return how, launches[-1][10:]

    launches, log, usual = [], torch.zeros(40, dtype=torch.int32), 0x7F00_0000_0000
    calls = [
        ({0: array(usual, 4096)}, log),
        ({1: array(usual + 4, 1)}, log[1:]),
        ({16: array(usual, 1 << 33)}, log),
        ({0: array(usual, 16, torch.bfloat16)}, log),
        ({0: array(usual, 16), 1: array(usual, 17)}, log),
        ({0: array(1 << 20, 16)}, log),
        ({0: array(0xFF00 << 48, 16)}, log),
    ]
    with stand_in_driver(lambda *arguments: launches.append(arguments)):
        searched = []
        for call in calls:
            launching._compiled.clear()
            searched.append(launched(*call))
        assert [launched(*call) for call in calls] == searched
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
            assert [launched(*call) for call in calls[:5]] == searched[:5]


def test_the_kernel_and_its_arguments_are_the_same():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton.test_direct_launch"]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    launch_both_ways()
