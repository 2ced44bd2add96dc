"""The program of one rank: `rank_main RANK WORLD_SIZE DIRECTORY`."""

import pickle
import sys
from pathlib import Path

from tests.integration.trtllm.simulation.gpu import GPU
from tests.integration.trtllm.simulation.ranks import WORLD

if __name__ == "__main__":
    rank, world_size, directory = sys.argv[1:]
    WORLD.connect(int(rank), int(world_size), directory)
    function, args, kwargs = pickle.loads(Path(directory, f"{rank}.pickle").read_bytes())
    try:
        function(*args, **kwargs)
    finally:
        GPU.write_record()
