#!/usr/bin/env bash
# Installs the project into fresh environments outside the checkout, and runs its main job there
# with no environment variable set.
#
#   tools/check_packages.sh PYTHON [wheel] [sdist] [git]
#
# PYTHON has the build tools. The one wheel is tried on both oneAPI generations.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath --no-symlinks "$1")
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# try FILTER REQUIREMENT...: installs, then runs the comparison's cases that match FILTER.
try() {
  local filter=$1
  shift
  echo "== $*"
  "$python" -m venv "$scratch/venv"
  (
    cd "$scratch"
    venv/bin/python -m pip install --quiet "$@"
    env -i venv/bin/python -c 'import dpctl, dpnp; print(dpctl.__version__, dpnp.__version__)'
    env -i venv/bin/lowp-sycl devices
    env -i venv/bin/python "$checkout/tests/support/installed_smoke.py"
    env -i venv/bin/lowp-sycl test -p "$filter" >log || { grep -v OK log; exit 1; }
    tail -n 3 log
  )
  rm -rf "$scratch/venv"
}

[ $# -gt 0 ] || set -- wheel sdist git
for kind in "$@"; do
  case $kind in
  wheel)
    "$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$scratch" \
      --config-settings=build-dir=build/kernels "$checkout"
    wheel=$(echo "$scratch"/lowp_sycl-*-py3-none-any.whl)
    try . "$wheel" 'dpctl==0.21.*' 'dpnp==0.19.*'
    try . "$wheel" 'dpctl==0.22.*' 'dpnp==0.20.*'
    ;;
  sdist)
    (cd "$checkout" && "$python" -c \
      'import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])' "$scratch")
    try f16 "$scratch"/lowp_sycl-*.tar.gz
    ;;
  git) try f16 "git+file://$checkout" ;;
  *) echo "unknown kind of package: $kind" >&2 && exit 2 ;;
  esac
done
