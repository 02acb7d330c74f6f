"""Files, folders and video in, and depth files out.

Each image is decoded, predicted and written on one of several threads, so those three overlap.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from depthjax import files
from depthjax.errors import InputError, about, abridge, require_choice
from depthjax.inference import naming
from depthjax.inference.focal import Focal
from depthjax.inference.model import DepthModel, decode
from depthjax.inference.outputs import Prediction
from depthjax.inference.scale import Known, fit_scale
from depthjax.ops import Camera
from depthjax.storage import records
from depthjax.storage.checksums import checksum
from depthjax.threads import WORKERS, ordered_map

log = logging.getLogger(__name__)
_MOST_WORKERS = min(WORKERS, 8)  # Each holds several full-size arrays.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one input."""

    source: Path
    stem: str  # of its outputs
    record: dict[str, Any] | None = None  # the content of its JSON file
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class _Job:
    model: DepthModel
    weights: str  # tells this model's outputs from another's
    out: Path
    formats: Sequence[str]
    focal_px: float | None
    fov_deg: float | None
    known: Sequence[Known]
    png_scale: float
    max_uncertainty: float | None

    @property
    def needs_uncertainty(self) -> bool:
        return "uncertainty" in self.formats or self.max_uncertainty is not None

    def predict(self, pixels: np.ndarray, focal: Focal, scale: float | None) -> tuple[Prediction, float]:
        """The prediction, and the factor applied to it, which is fitted here if `scale` is None."""
        description = self.model.description
        depth, uncertainty = self.model.maps_at_focal(pixels, focal, uncertainty=self.needs_uncertainty)
        if not np.isfinite(depth).all():
            raise InputError("the model's output is not finite")
        scale = scale or (fit_scale(depth, self.known) if self.known else 1.0)
        depth *= scale
        # Depth follows the focal length, so the range that it usually takes does too.
        camera = Camera.centred(focal.pixels, *depth.shape)
        zoom = scale * description.framing.for_prediction(depth.shape, camera).camera(camera).fx / description.focal_px
        near, far = (zoom * bound for bound in description.depth_range)
        unit = "m" if self.known else description.unit
        filters = description.unsupervised_top, uncertainty, self.max_uncertainty
        return Prediction(pixels, depth, camera, unit, (near, far), *filters), scale

    def begin(self, path: Path, pixels: np.ndarray, exif: Focal | None) -> tuple[Prediction, Focal, dict[str, Any]]:
        """Predicts an input's first frame, and gives the facts for its record."""
        with about(path):
            focal = self.model.focal(pixels.shape[:2], self.focal_px, self.fov_deg, exif)
            if self.model.metric and not self.known:
                focal.require_certain()
            prediction, scale = self.predict(pixels, focal, None)
        facts = {
            "units": "metres" if prediction.unit == "m" else records.RELATIVE,
            "quantity": "camera z",
            "weights_crc32": self.weights,
            "height": pixels.shape[0],
            "width": pixels.shape[1],
            "intrinsics": prediction.camera._asdict(),
            "focal_source": focal.source,
            "scale": scale,
            "scale_source": "known_depths" if self.known else "focal_length",
            "preview_range": prediction.colour_range,
        }
        if self.max_uncertainty is not None:
            facts["max_uncertainty"] = self.max_uncertainty
        if "png" in self.formats:
            facts |= {"png_scale": self.png_scale, "png_saturated_pixels": prediction.beyond_png(self.png_scale)}
        return prediction, focal, facts

    def write(self, source: Path, prediction: Prediction, base: Path, formats: Sequence[str]) -> None:
        with about(source):
            for kind in formats:
                files.write_whole(f"{base}{records.ENDINGS[kind]}", prediction.encode(kind, self.png_scale))

    def image(self, path: Path, base: Path) -> tuple[dict[str, Any], str]:
        prediction, _, facts = self.begin(path, *decode(path))
        self.write(path, prediction, base, self.formats)
        return facts, ""

    def video(self, path: Path, base: Path) -> tuple[dict[str, Any], str]:
        """Writes outputs whose names start with `base`. Gives the record's facts, and what is wrong with the file."""
        from depthjax.inference import video

        folder, kinds = Path(f"{base}{records.VIDEO_FRAMES}"), [kind for kind in self.formats if kind != "preview"]
        with contextlib.ExitStack() as stack:
            reader = stack.enter_context(contextlib.closing(video.Reader(path)))
            frames = iter(reader)
            if (first := next(frames, None)) is None:
                raise InputError(f"{path}: {reader.fault or 'has no frame that can be decoded'}")
            _, focal, facts = self.begin(path, first, None)
            if "preview" in self.formats:
                append = stack.enter_context(video.writer(Path(f"{base}{records.VIDEO_PREVIEW}"), reader.rate))

            def one(item: tuple[int, np.ndarray]) -> tuple[np.ndarray | None, int]:
                with about(path):
                    prediction, _ = self.predict(item[1], focal, facts["scale"])
                self.write(path, prediction, folder / f"{item[0]:06d}", kinds)
                saturated = prediction.beyond_png(self.png_scale) if "png" in self.formats else 0
                return prediction.preview() if "preview" in self.formats else None, saturated

            done, total = ordered_map(one, enumerate(itertools.chain([first], frames)), _MOST_WORKERS), 0
            stack.callback(done.close)  # Or after a failure its threads would go on writing.
            progress = tqdm(done, path.name, reader.length, leave=False, unit="frame", disable=None)
            for index, (picture, saturated) in enumerate(progress):
                total += saturated
                if picture is not None:
                    append(picture, reader.times[index])
        facts |= {"frames": len(reader.times), "frames_per_second": float(reader.rate)}
        facts |= {"png_saturated_pixels": total} if "png" in self.formats else {}
        return facts | {"frame_times_s": [round(time, 6) for time in reader.times]}, reader.fault

    def run(self, item: tuple[Path, naming.Claim]) -> Outcome:
        path, claim = item
        try:
            with records.staging(self.out) as staged:
                facts, fault = (self.video if naming.is_video(path) else self.image)(path, staged / claim.stem)
            record = records.publish(staged, claim.stem, path, facts, claim.earlier)
            if fault:
                raise InputError(f"{path}: {fault}. Its outputs hold the {facts['frames']} frames that could be read")
            return Outcome(path, claim.stem, record)
        except InputError as error:
            return Outcome(path, claim.stem, error=str(error))


def predict_files(
    model: DepthModel,
    inputs: files.PathLike | Sequence[files.PathLike],
    out: files.PathLike,
    *,
    formats: Sequence[str] = ("npy", "preview"),
    focal_px: float | None = None,
    fov_deg: float | None = None,
    known: Sequence[Known] = (),
    png_scale: float = 256.0,
    max_uncertainty: float | None = None,
) -> list[Outcome]:
    """Writes `formats` and a JSON record for each input. One that fails is reported, and the rest finish.

    `known` depths fit the scale of a single image, or of a video from its first frame. Point clouds leave out
    the pixels whose expected relative error is above `max_uncertainty`.
    """
    model.require_single_image()
    formats = [kind.strip().lower() for kind in (formats.split(",") if isinstance(formats, str) else formats)]
    for kind in formats:
        require_choice("the format", kind, records.ENDINGS)
    if not 0 < png_scale < math.inf:
        raise InputError(f"the PNG scale is {png_scale}; it should be above zero")
    if max_uncertainty is not None and not (0 < max_uncertainty < math.inf and "ply" in formats):
        raise InputError(
            "the largest uncertainty filters point clouds, so it should be above zero, with the format ply"
        )
    paths, directory = naming.list_inputs(inputs), files.local(out)
    if known and len(paths) > 1:
        raise InputError("known depths belong to one image or video; predict the others separately")
    weights = f"{checksum(jax.device_get(model.variables)):08x}"
    job = _Job(model, weights, directory, formats, focal_px, fov_deg, known, png_scale, max_uncertainty)
    if job.needs_uncertainty:
        model.require_uncertainty()
    directory.mkdir(parents=True, exist_ok=True)
    items = list(zip(paths, naming.claim_stems(paths, directory, formats), strict=True))
    # A video spreads its own frames over the threads.
    photos, videos = ([item for item in items if naming.is_video(item[0]) == kind] for kind in (False, True))
    finished = itertools.chain(ordered_map(job.run, photos, _MOST_WORKERS), map(job.run, videos))
    outcomes = []
    for outcome in tqdm(finished, "predicting", len(items), leave=False, unit="file", disable=None):
        if outcome.record is None:
            log.error(outcome.error)
        elif outcome.record.get("png_saturated_pixels"):
            log.warning(f"{outcome.source}: depth beyond {65535 / png_scale:g} saturates the PNG; lower --png-scale")
        if outcome.record and outcome.stem != outcome.source.stem:
            log.info(f"{outcome.source}: its name was taken, so its outputs are called {outcome.stem}")
        outcomes.append(outcome)
    if kept := [name for outcome in outcomes if outcome.record for name in outcome.record["earlier_outputs"]]:
        log.warning(f"Left from an earlier prediction, and not described by the new records: {abridge(kept)}")
    return outcomes
