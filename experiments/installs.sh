#!/usr/bin/env bash
# Installs the last commit into a fresh environment, and runs the demo and every config for two steps, outside the
# checkout. The configs keep their architectures, on small images.
# usage: [PYTHON=python3.13] experiments/installs.sh wheel|git SCRATCH_DIRECTORY
set -euo pipefail
repository="$(git rev-parse --show-toplevel)"
mkdir -p "$2" && cd "$2"
"${PYTHON:-python3}" -m venv venv
source="git+file://$repository"
if [ "$1" = wheel ]; then
  venv/bin/pip wheel --quiet --no-deps "$source"
  source="$(echo depthjax-*.whl)"
fi
venv/bin/pip install --quiet "$source"
short=(--config.num_steps=2 --config.data.image_size='(48,96)')
venv/bin/depthjax demo "${short[@]}" --config.data.sources=synthetic:train=8,test=4,size=48x96
for name in $(venv/bin/python -c 'import depthjax; print(*depthjax.config.names())'); do
  echo "== $name"
  venv/bin/depthjax train --config "$name" --workdir "runs/$name" --data synthetic:train=8,size=48x96 "${short[@]}" \
    --config.tensorboard=False
done
