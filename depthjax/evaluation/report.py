"""One self-contained HTML page for a result. Everything that came from a user's files goes through `escape`."""

import base64
from collections.abc import Iterable
from html import escape

import numpy as np

from depthjax import images, pictures
from depthjax.evaluation import breakdown
from depthjax.evaluation.evaluator import Evaluation, final_prediction
from depthjax.evaluation.metrics import NAMES
from depthjax.evaluation.protocols import PROTOCOLS
from depthjax.evaluation.results import FrameScore, Result
from depthjax.resizing import at_width, resize_bilinear, resize_image, resize_truth

_PICTURE_WIDTH = 600
_WORST_ERROR = 0.5  # The relative error at the top of the colour scale.
_PRINTED = ("abs_rel", "sq_rel", "rmse", "rmse_log", "delta1", "delta2", "delta3")
# By (dataset, protocol, truth type), where a paper names a protocol. As printed, and not measured here.
_PAPERS = {
    ("kitti", "kitti_newcrfs", "improved"): ("V2Depth, Table 2", (0.043, 0.150, 1.989, 0.069, 0.981, 0.998, 0.999)),
    ("kitti", "kitti_dro", "improved"): ("V2Depth, Table 1", (0.037, 0.143, 1.985, 0.068, 0.983, 0.998, 0.999)),
    ("kitti", "kitti_dro", "raw"): ("V2Depth, Table 1, two frames", (0.061, 0.425, 2.788, 0.116, 0.952, 0.985, 0.992)),
    ("make3d", "make3d_pmpnet", "ray_length"): ("PMPNet, Table II", (0.101, 1.736, 4.337, 0.062)),
}
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # No script, and no request.
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 1220px; padding: 0 1em; color: #1c1c1c }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .25em .9em .25em 0; text-align: left; border-bottom: 1px solid #ddd }
h3, td { overflow-wrap: anywhere } .numbers td { white-space: nowrap; font-size: 90% }
.bar { display: inline-block; height: .8em; background: #3b6ea5 }
.frame { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: .6em }
figure { margin: 0 } img { width: 100% } figcaption { color: #555 }
"""


def _row(label: str, cells: Iterable[str], tag: str = "td") -> str:
    """`cells` are HTML already."""
    return f"<tr><th>{escape(label)}</th>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _scores(evaluation: Evaluation, result: Result) -> str:
    rows = [_row("", NAMES, "th"), _row("This result", (f"<b>{value:.4f}</b>" for value in result.metrics.values()))]
    if interval := (stored := result.to_json())["interval_95"]:
        label = f"95% interval over {stored['resampled']}"
        rows.append(_row(label, (f"{low:.3f} to {high:.3f}" for low, high in interval.values())))
    protocol, (dataset, split, truth_type) = evaluation.protocol, evaluation.origin or ("", "", "")
    paper = _PAPERS.get((dataset, protocol.name, truth_type))
    if paper and protocol == PROTOCOLS[protocol.name] and split == protocol.split:
        printed = dict(zip(_PRINTED, paper[1], strict=False))
        cells = (f"{printed[name]:.3f}" if name in printed else "" for name in NAMES)
        rows.append(_row(f"The paper's figure, on the whole split: {paper[0]}", cells))
    return f'<h2>Scores</h2><table class="numbers">{"".join(rows)}</table>'


def _sparsification(result: Result) -> dict[str, dict[str, float]]:
    curve = result.sparsification or {"removed": [], "by_uncertainty": []}
    points = zip(curve["removed"][::2], curve["by_uncertainty"][::2], strict=True)
    return {f"{share:.0%}": {"abs_rel": error, "num_images": len(result.frames)} for share, error in points}


def _bars(title: str, parts: dict[str, dict[str, float]]) -> str:
    if not parts:
        return ""
    longest = max(part["abs_rel"] for part in parts.values()) or 1
    rows = [_row("", ("abs_rel", "images", ""), "th")]
    for name, part in parts.items():
        bar = f'<span class="bar" style="width: {240 * part["abs_rel"] / longest:.0f}px"></span>'
        rows.append(_row(name, (f"{part['abs_rel']:.4f}", f"{part['num_images']}", bar)))
    return f'<h2>{title}</h2><table class="numbers">{"".join(rows)}</table>'


def _figure(caption: str, picture: np.ndarray, kind: str) -> str:
    source = f"data:image/{kind.lower()};base64,{base64.b64encode(images.encode(picture, kind)).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'


def _frame(evaluation: Evaluation, rank: str, frame: FrameScore) -> str:
    case = next(case for case in evaluation.cases if case.name == frame.name)
    pair = case.load()
    assert pair is not None
    protocol = evaluation.protocol.for_truth(metric=case.metric)
    valid = protocol.valid(pair.truth)
    prediction, truth = final_prediction(pair, protocol, valid), np.where(valid, pair.truth, 0)
    shape = pair.truth.shape if pair.image is None else pair.image.shape
    size = at_width(shape, _PICTURE_WIDTH)
    # Offset by one, since 0 stands for "not scored".
    error = resize_truth(np.where(valid, 1 + np.abs(prediction - truth) / np.where(valid, truth, 1), 0), size)
    span, unit = (truth[valid].min() / 1.01, truth[valid].max() * 1.01), images.depth_unit(metric=case.metric)

    def depth(values: np.ndarray) -> np.ndarray:
        return pictures.with_colour_bar(pictures.depth_picture(values, span), span, unit)

    errors = np.where(error[..., None] > 0, pictures.heat(error - 1, 0, _WORST_ERROR, "viridis"), np.uint8(0))
    figures = [
        "" if pair.image is None else _figure("Image", resize_image(pair.image, size), "JPEG"),
        _figure(f"Relative error: purple is 0, yellow {_WORST_ERROR:.0%} or more, black not scored", errors, "PNG"),
        _figure("Truth, where it is scored", depth(resize_truth(truth, size)), "PNG"),
        _figure("Prediction, as it is scored", depth(resize_bilinear(prediction, size)), "JPEG"),
    ]
    heading = f"{rank}: {escape(frame.name)} (abs_rel {frame.metrics['abs_rel']:.3f})"
    return f'<h3>{heading}</h3><div class="frame">{"".join(figures)}</div>'


def html_report(evaluation: Evaluation, result: Result) -> bytes:
    """The page, as UTF-8. It predicts its three pictured frames again, so no prediction is kept for all."""
    title = escape(f"Depth evaluation: {result.data}, {result.protocol}")
    body = [f"<table>{''.join(_row(key, [escape(value)]) for key, value in result.facts().items())}</table>"]
    if ranked := sorted(result.frames, key=lambda frame: frame.metrics["abs_rel"]):
        shown = {"Best": ranked[0], "Median": ranked[len(ranked) // 2], "Worst": ranked[-1]}
        body += [
            _scores(evaluation, result),
            _bars("Error by distance", result.parts(list(breakdown.BANDS))),
            _bars("Error at depth edges", result.parts(breakdown.EDGES)),
            _bars("Error without the most uncertain pixels", _sparsification(result)),
            "<h2>Frames</h2>",
            *(_frame(evaluation, rank, frame) for rank, frame in shown.items()),
        ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{''.join(body)}</html>"
    ).encode(errors="replace")
