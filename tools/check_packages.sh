#!/usr/bin/env bash
# Installs the project into fresh environments outside the checkout, and runs its main job there
# with no environment variable set.
#
#   tools/check_packages.sh PYTHON [wheel] [sdist] [git]
#
# PYTHON has the build tools. The one wheel is tried on both oneAPI generations: on the older with
# every lower bound of pyproject.toml, PyTorch's too, and on the newer with the latest releases.
set -euo pipefail
shopt -s extglob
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
  (
    cd "$scratch"
    venv/bin/python -m pip install --quiet "$@"
    env -i venv/bin/python -c 'import dpctl, dpnp; print(dpctl.__version__, dpnp.__version__)'
    env -i venv/bin/lowp-sycl devices
    env -i venv/bin/python "$checkout/tests/support/installed_smoke.py"
    env -i venv/bin/lowp-sycl test -p "$filter" >log || { grep -v OK log; exit 1; }
    tail -n 3 log
  )
}

try_afresh() {
  "$python" -m venv --clear "$scratch/venv"
  try "$@"
}

# install_as_in_readme REQUIREMENT ARGUMENT...: the README's command, with these for its ".".
install_as_in_readme() {
  local command
  command=$(grep -m 1 '^pip install \.' "$checkout/README.md")
  PATH=$scratch/venv/bin:$PATH bash -c "${command/./'"$@"'}" pip "$@"
}

# try_lower_bounds WHEEL. PyTorch comes from conda-forge, since pip's brings gigabytes of CUDA.
try_lower_bounds() {
  local prefix oldest=$scratch/oldest.txt
  grep -oE '"[[:alnum:]_-]+>=[0-9.]+' "$checkout/pyproject.toml" | tr -d '"' | tr '>' '=' >"$oldest"
  prefix=$("$python" "$checkout/cmake/conda_env.py" oldest-torch)
  "$prefix/bin/python" -m venv --clear --system-site-packages "$scratch/venv"
  try . "$1" --constraint "$oldest"

  echo "== the oldest PyTorch"
  install_as_in_readme "$1[transformers]" pytest hypothesis peft diffusers \
    --quiet --constraint "$oldest"
  # The tests need PoCL, which that environment has no tool to fetch.
  "$python" "$checkout/cmake/conda_env.py" pocl >/dev/null
  "$scratch/venv/bin/pytest" --quiet --disable-warnings -p no:cacheprovider \
    "$checkout"/tests/array/test_tensors.py \
    "$checkout"/tests/nn/test_@(layers|memory|models|transforms|weight).py
}

# try_beside_xpu_torch WHEEL: the README's command adds only what fits the runtime that is there.
# It follows try_lower_bounds, whose runtime it takes for that of an XPU build of PyTorch. That
# build is a stand-in, which like the real ones pins each package of its runtime.
try_beside_xpu_torch() {
  local pip=$scratch/venv/bin/pip record pins added
  echo "== beside an XPU build of PyTorch"
  "$pip" uninstall --quiet --yes lowp_sycl dpctl dpnp onemkl-sycl-stats onemkl-sycl-vm
  record=$(echo "$scratch"/venv/lib/python*/site-packages)/torch-2.11.0+xpu.dist-info
  pins=$("$pip" freeze | sed -nE 's/^(intel-|dpcpp-|onemkl-|mkl=|tbb=|umf=).*/Requires-Dist: &/p')
  mkdir "$record"
  printf 'Metadata-Version: 2.1\nName: torch\nVersion: 2.11.0+xpu\n%s\n' "$pins" >"$record/METADATA"
  added=$(install_as_in_readme "$1[torch]" --dry-run | grep '^Would install')
  echo "$added"
  [[ $added == *dpctl-0.21.* && ! $added =~ \ (torch|intel|dpcpp|mkl)- ]]
}

[ $# -gt 0 ] || set -- wheel sdist git
for kind in "$@"; do
  case $kind in
  wheel)
    "$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$scratch" \
      --config-settings=build-dir=build/kernels "$checkout"
    wheel=$(echo "$scratch"/lowp_sycl-*-py3-none-any.whl)
    try_lower_bounds "$wheel"
    try_beside_xpu_torch "$wheel"
    try_afresh . "$wheel" 'dpctl==0.22.*' 'dpnp==0.20.*'
    ;;
  sdist)
    (cd "$checkout" && "$python" -c \
      'import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])' "$scratch")
    try_afresh f16 "$scratch"/lowp_sycl-*.tar.gz
    ;;
  git) try_afresh f16 "git+file://$checkout" ;;
  *) echo "unknown kind of package: $kind" >&2 && exit 2 ;;
  esac
done
