"""The demo that the README ran must beat row medians by a third, place the road, and cope with other aspect ratios."""

import numpy as np

import depthjax
from depthjax import config, demo
from depthjax.data.readers import synthetic

settings = config.load("v2depth_demo")
scores = demo.run(settings, "runs/demo")
assert scores is not None
error, baseline = (result.metrics["abs_rel"] for result in scores)
assert error <= baseline * 2 / 3, (error, baseline)

model, planes = depthjax.load("runs/demo"), []
source = synthetic.Settings.parse(settings.data.sources[0].removeprefix("synthetic:"))
for index, frame in enumerate(depthjax.data.open_dataset(settings.data.sources[0]).split("test").frames):
    camera = frame.camera
    to_world, truth = source.path("test", index)[1][0].inverse(), frame.truths["depth"].load()
    depths = truth, model.predict(frame.image.load(), camera.fx)
    true_y, y = (np.asarray(to_world.apply(camera.unproject(depth)))[..., 1] for depth in depths)
    ground = y[(np.abs(true_y) < 1e-3) & (truth < 20)]
    planes.append((abs(np.median(ground)), np.median(np.abs(ground - np.median(ground)))))
offset, roughness = np.median(planes, 0)
print(f"Predicted ground within 20 m is {offset:.3f} m from its true height, and {roughness:.3f} m from flat.")
assert max(offset, roughness) < 0.1

for size in ("48x192", "108x192", "144x192"):
    other = depthjax.evaluation.evaluate(model, f"synthetic:size={size}").metrics["abs_rel"]
    print(f"abs_rel at {size}: {other:.3f}")
    assert other < 1.5 * error
