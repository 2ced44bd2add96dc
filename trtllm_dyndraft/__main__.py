"""Runs the command line as `python -m trtllm_dyndraft`."""

from trtllm_dyndraft.cli.main import main

if __name__ == "__main__":
    main()
