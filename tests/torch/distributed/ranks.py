"""Real processes, joined by gloo on loopback, that stay up to run one function after another."""

import datetime
import multiprocessing
import os
import traceback
from unittest import mock

import torch
import torch.distributed as dist

# A rank that is left waiting in a collective fails after this, and so does its test.
PATIENCE = datetime.timedelta(seconds=120)


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, size, rank)
    while True:
        function, arguments, backend = connection.recv()
        try:
            with mock.patch.dict(os.environ, FINITELY_BACKEND=backend):
                connection.send((function(rank, *arguments), None))
        except Exception:
            connection.send((None, f"rank {rank}: {traceback.format_exc()}"))


class Ranks:
    def __init__(self, size, store):
        context = multiprocessing.get_context("spawn")
        self._connections, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self._processes = [
            context.Process(target=_serve, args=(rank, size, store, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process, end in zip(self._processes, ends, strict=True):
            process.start()
            end.close()

    def run(self, function, *arguments, backend="portable"):
        """What `function(rank, *arguments)` returns on each rank. Return arrays, not tensors.

        The default back end is the one that compiles nothing.
        """
        for connection in self._connections:
            connection.send((function, arguments, backend))
        results, errors = zip(*(connection.recv() for connection in self._connections), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return list(results)

    def close(self):
        for process in self._processes:
            process.terminate()
            process.join()


def collectives_so_far(group=None):
    """gloo's own count, which sees every collective however it was started."""
    return (group or dist.group.WORLD)._get_sequence_number_for_group()
