"""Starting one process for each device, by ourselves or under ``torchrun``."""

import gc
import os
import signal
import socket
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ..messages import Failed, exit_status

__all__ = ["launch"]


def launch[Result](
    work: Callable[[], Result],
    cuda: bool,
    processes: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> Result | None:
    """Run ``work`` in ``processes`` processes on each machine.

    Returns:
        Its result if it ran in this process, and None if others had to be started.
    """
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized():
        local, rank, world = (
            int(os.environ[name]) for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE")
        )
        return _join(work, cuda, "env://", local, rank, world)
    if processes * machines <= 1:
        return work()
    if cuda and processes > torch.cuda.device_count():
        raise ValueError(
            f"--num-gpus is {processes}, and this machine has {torch.cuda.device_count()}"
        )
    if url == "auto":
        if machines > 1:
            raise ValueError("Several machines need --dist-url tcp://HOST:PORT, naming machine 0")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    place = (work, cuda, url, machine_rank, processes, machines)
    workers = mp.start_processes(_worker, place, processes, join=False)

    def pass_on(number: int, _: object) -> None:
        for process in workers.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    handlers = {n: signal.signal(n, pass_on) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        while not workers.join(grace_period=10):
            pass
    except mp.ProcessExitedException as error:
        raise Failed(error.exit_code if error.exit_code > 0 else 128 - error.exit_code) from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return None


def _worker(
    local: int,
    work: Callable[[], object],
    cuda: bool,
    url: str,
    machine: int,
    processes: int,
    machines: int,
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // processes, 1))
    rank, world = machine * processes + local, machines * processes
    raise SystemExit(exit_status(lambda: _join(work, cuda, url, local, rank, world)))


def _join[Result](
    work: Callable[[], Result], cuda: bool, url: str, local: int, rank: int, world: int
) -> Result:
    if cuda:
        torch.cuda.set_device(local)
    dist.init_process_group("nccl" if cuda else "gloo", url, rank=rank, world_size=world)
    result = work()  # After a failure the others may never arrive, so nothing waits for them.
    gc.collect()  # A group that DDP still holds would be torn down at shutdown, which can abort.
    dist.barrier()
    dist.destroy_process_group()
    return result
