"""The sharded loss and `watch` on `paddle.distributed`, in two real processes."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path


def test_two_ranks(tmp_path):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        endpoints = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("ranks.py")],
            env=os.environ
            | {
                "PADDLE_DISTRI_BACKEND": "gloo",
                "GLOO_SOCKET_IFNAME": "lo",
                "PADDLE_TRAINER_ID": str(rank),
                "PADDLE_TRAINERS_NUM": "2",
                "PADDLE_CURRENT_ENDPOINT": endpoint,
                "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            },
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(outputs)
    assert all("done\n" in output for output in outputs)
