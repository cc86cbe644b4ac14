"""Starting one process for each device, by ourselves or under ``torchrun``."""

import gc
import os
import signal
import socket
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

__all__ = ["launch"]


def launch(
    work: Callable[[], int],
    *,
    cuda: bool,
    processes: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> int:
    """Run ``work`` in ``processes`` processes on each machine, and return an exit status."""
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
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

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    try:
        while not workers.join(grace_period=10):
            pass
    except mp.ProcessExitedException as error:
        return error.exit_code if error.exit_code > 0 else 128 - error.exit_code
    return 0


def _worker(
    local: int,
    work: Callable[[], int],
    cuda: bool,
    url: str,
    machine: int,
    processes: int,
    machines: int,
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // processes, 1))
    raise SystemExit(
        _join(work, cuda, url, local, machine * processes + local, machines * processes)
    )


def _join(work: Callable[[], int], cuda: bool, url: str, local: int, rank: int, world: int) -> int:
    if cuda:
        torch.cuda.set_device(local)
    dist.init_process_group("nccl" if cuda else "gloo", url, rank=rank, world_size=world)
    status = work()
    if not status:  # After a failure the others may never arrive.
        # A group that DDP still holds would be torn down during shutdown, which can abort.
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
    return status
