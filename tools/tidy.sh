#!/usr/bin/env bash
# Runs clang-tidy on each source as device code.   tools/tidy.sh ICPX_PREFIX SOURCE...
set -euo pipefail
prefix=$1
shift
printf '%s\0' "$@" | xargs -0 -P "$(nproc)" -I {} \
  "$prefix/bin/compiler/clang-tidy" --quiet {} -- \
  -std=c++20 -fsycl -fsycl-device-only -Isycl_src/include -isystem "$prefix/include"
