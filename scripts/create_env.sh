#!/usr/bin/env bash
# Builds .conda/ from conda-forge, which has detectron2, and installs this checkout into it.
set -euo pipefail
cd "$(dirname "$0")/.."

install_micromamba() {
  python3 -m pip install --quiet --target .micromamba/rattler py-rattler
  PYTHONPATH=.micromamba/rattler python3 - <<'PYTHON'
import asyncio, os, rattler

async def main():
    found = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(found, target_prefix=os.path.abspath(".micromamba/env"), show_progress=False)

asyncio.run(main())
os._exit(0)  # rattler's threads can abort the interpreter's shutdown.
PYTHON
}

if [ ! -x .conda/bin/python ]; then
  solver=$(type -P micromamba mamba conda | head -n 1 || true)
  if [ -z "$solver" ]; then
    solver=.micromamba/env/bin/micromamba
    [ -x "$solver" ] || install_micromamba
  fi
  if nvidia-smi >/dev/null 2>&1; then
    builds=('detectron2=0.6=cuda*')
  elif [ "$(uname -sm)" = "Linux x86_64" ]; then
    builds=('detectron2=0.6=cpu*' 'pytorch=*=cpu_mkl*')
  else
    builds=('detectron2=0.6')
  fi
  # 3.13 is the last Python that conda-forge's detectron2 is built for.
  builds+=('python>=3.13' 'pytorch>=2.9' 'setuptools<82')
  echo "Creating .conda/ with ${builds[*]}"
  rm -rf .conda  # What an interrupted attempt left.
  "$solver" create --yes --quiet --prefix "$PWD/.conda" --override-channels --channel conda-forge \
    "${builds[@]}" torchvision py-opencv pycocotools shapely pip
fi
.conda/bin/python -m pip install --quiet --root-user-action ignore --editable '.[dev]'
