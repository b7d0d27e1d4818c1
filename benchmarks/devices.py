"""A few kinds of run on the CPU and on another device: python -m benchmarks.devices cuda"""

import sys

from benchmarks.features import speed
from benchmarks.timing import row, table

RUNS = (
    "algo=q_lambda steps=20000",
    "algo=q_lambda num_envs=1024 steps=1e6",
    "algo=qsigma net.hidden=[512,512] batch_size=256 steps=3000",
    "algo=pqn num_envs=1024 net.hidden=[256,256] batch_size=4096 steps=1e6",
)

if __name__ == "__main__":
    devices = ["cpu", *sys.argv[1:]]
    table(["Steps/s", *devices])
    for options in RUNS:
        row([f"`{options}`", *(speed(f"{options} compile=true device={device}") for device in devices)])
