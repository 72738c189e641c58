"""The log that deferred scans write into: integers on each device, read by the host at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from finitely.torch import scans

SLOTS = 1 << 17


class Log:
    def __init__(self) -> None:
        self.reads = 0
        self._used = 0
        # Slots are numbered across devices, so a slot is 0 on all devices but one.
        self._entries: dict[torch.device, Tensor] = {}

    def scan(self, tensors: Sequence[Tensor]) -> Sequence[int]:
        slots = range(self._used, self._used + len(tensors))
        if len({tensor.device for tensor in tensors}) > 1:
            return [slot for tensor in tensors for slot in self.scan([tensor])]
        if tensors:
            scans.log_kinds(tensors, self._take(tensors[0].device, len(tensors)))
        return slots

    def note(self, scalar: Tensor) -> int:
        self._take(scalar.device, 1).view(torch.float32).copy_(scalar.detach().real)
        return self._used - 1

    def is_nearly_full(self) -> bool:
        return self._used > SLOTS // 2

    def can_read(self) -> bool:
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def read(self) -> Sequence[int]:
        self.reads += 1
        total = torch.zeros(self._used, dtype=torch.int32, device="cpu")
        for device, entries in self._entries.items():
            _wait_for(device)  # scans on other streams
            total |= entries[: self._used].cpu()
            entries[: self._used].zero_()
            _wait_for(device)
        self._used = 0
        return total.tolist()

    def _take(self, device: torch.device, count: int) -> Tensor:
        if device not in self._entries:
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self._entries[device] = torch.zeros(SLOTS, dtype=torch.int32, device=device)
        self._used += count
        return self._entries[device][self._used - count : self._used]


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
