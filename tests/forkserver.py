"""Runs commands in forks of one process that has already paid for importing a framework.

Each line of input is a request in JSON, and is answered with the command's exit code.
"""

import json
import os
import runpy
import sys

import finitely
import finitely.cli.supervision

if sys.argv[1] == "paddle":
    import paddle

    finitely.all_finite(paddle.ones([1]))
else:
    import torch
    import torch._dynamo

    torch.set_num_threads(1)
    finitely.all_finite(torch.ones(1))


def serve():
    """Returns only in a child, which then ends as a program of its own would."""
    for line in sys.stdin:
        request = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            return request
    os._exit(0)


if __name__ == "__main__":
    import gc
    import signal

    gc.freeze()  # or each child would spend a second collecting torch as it exits
    request = serve()
    signal.alarm(request["timeout"])
    os.chdir(request["folder"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(request["outputs"], 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = request["command"]
    if sys.argv[0] == "finitely":
        finitely.cli.main()
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
