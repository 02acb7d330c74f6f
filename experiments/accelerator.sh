#!/usr/bin/env bash
# The speed and accuracy of v2depth_kitti on one accelerator. Run it from the repository's root.
# usage: experiments/accelerator.sh KITTI_FOLDER OUT [--config.KEY=VALUE ...]
# Without the Hugging Face hub, pass --config.backbone_weights=resnet18.safetensors; float16 will do.
set -euo pipefail
data="folder:$1" out="$2"
shift 2
python -m experiments.benchmark 'predict v2depth_kitti 320x960 x1$' 'train v2depth_kitti 320x960 x4' --out "$out"
python -m depthjax train --config experiments/short_run.py --data "$data" --workdir "$out/run" "$@"
python -m depthjax eval --model "$out/run" --data "$data" --protocol kitti_bts --json "$out/accuracy.json"
