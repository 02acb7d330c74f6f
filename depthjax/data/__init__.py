"""From files to batches: readers list frames, frames decode to examples, and pipelines stack those into batches."""

from depthjax.data.examples import Example, load_example
from depthjax.data.frames import Dataset, Frame, Split
from depthjax.data.sources import open_dataset

__all__ = ["Dataset", "Example", "Frame", "Split", "load_example", "open_dataset"]
