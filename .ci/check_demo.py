"""The demo that the README ran must beat each row's median depth by a third."""

from depthjax import config, demo

scores = demo.run(config.load("v2depth_demo"), "runs/demo")
assert scores is not None
model, baseline = (result.metrics["abs_rel"] for result in scores)
assert model <= baseline * 2 / 3, (model, baseline)
