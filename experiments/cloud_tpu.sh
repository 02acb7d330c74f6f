#!/usr/bin/env bash
# Starts one run on every host of a Cloud TPU slice that has depthjax installed with its tpu extra.
# usage: experiments/cloud_tpu.sh NAME ZONE --config v2depth_kitti --data kitti:gs://B/data --workdir gs://B/run \
#          --config.batch_size=32
# After a pre-emption, the same command resumes the run.
set -euo pipefail
name="$1" zone="$2"
shift 2
gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all \
  --command="python3 -m depthjax train --distributed $(printf '%q ' "$@")"
