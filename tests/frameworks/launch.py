"""Ranks under torchrun, on loopback."""


def torchrun(processes, ranks, script, *arguments):
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = [*where, f"--nproc-per-node={ranks}", str(script), *map(str, arguments)]
    return processes.python(
        f"from torch.distributed.run import main; main({words!r})", env={"GLOO_SOCKET_IFNAME": "lo"}
    )
