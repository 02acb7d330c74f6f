"""Speed and memory of every op, model and command, beside the peers that install from PyPI."""
