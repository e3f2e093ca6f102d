"""Two ways to test, on a CPU, what would go wrong in a CUDA graph."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore._programs import Program, program
from rlcore._programs.recording import _obstacle_in


class _NoReads(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert "reads" not in (_obstacle_in(op, types, args) or ""), f"{op} reads on the host."
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def no_host_reads():
    """Fail if the block reads a tensor's values in Python, which would wait for a GPU."""
    fail = mock.Mock(side_effect=AssertionError("A tensor was read on the host."))
    with mock.patch.multiple(torch.Tensor, numpy=fail, tolist=fail), _NoReads():
        yield


@contextlib.contextmanager
def replaying():
    """Record every program at its first calls. It gives a list with an entry for each replay."""
    replays, replayed = [], program._replayed

    def counted(replay, *rest):
        replays.append(replay)
        return replayed(replay, *rest)

    at_once = mock.patch.object(Program, "_first_wait", return_value=0)
    with at_once, mock.patch.multiple(program, _replayed=counted, PLAIN_CALLS=0):
        yield replays


def plainly():
    """Record no program."""
    return mock.patch.object(Program, "_first_wait", return_value=10**9)
