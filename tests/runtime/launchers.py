"""Real launchers, on the loopback interface."""

import socket
import subprocess
import sys

from tests.commands import environment


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(command, gpu=False):
    hidden = {} if gpu else {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, command)],
        env=environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **hidden),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def torchrun(ranks, module, *args, nodes=1, node=0, port=None, gpu=False):
    where = ["--nnodes", nodes, "--node_rank", node, "--master_addr", "127.0.0.1", "--master_port", port or free_port()]
    return start(["torch.distributed.run", *where, "--nproc_per_node", ranks, "-m", module, *args], gpu)


def deepspeed(ranks, module, *args, gpu=False):
    where = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    where += ["--include", "localhost:" + ",".join(map(str, range(ranks)))] if gpu else ["--num_accelerators", ranks]
    return start(["deepspeed.launcher.runner", *where, "--module", module, *args], gpu)


def finish(process, status=0, timeout=400):
    """The launcher's output, once it has ended. `status` None stands for any failure."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output
