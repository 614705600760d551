# shellcheck shell=bash
# What apps/quickstart, tests/run and .ci/run share. Source it from the repository's root.

# shellcheck disable=SC2034
build_packages=(
  cmake g++ ninja-build protobuf-compiler libavif-dev libcli11-dev libcsv-dev libeigen3-dev
  libfmt-dev libgraphicsmagick1-dev libgtest-dev libhdf5-dev libheif-dev libjpeg-dev libleveldb-dev
  liblmdb-dev libmpg123-dev libnetpbm-dev libpng-dev libprotobuf-dev libsndfile1-dev libstb-dev
  libtiff-dev libutf8proc-dev libwebp-dev nlohmann-json3-dev zlib1g-dev
)

# Installs those of the named Debian packages that are missing.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu; assuming that you have the likes of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# Configures build/, with any options in $CORTADO_CMAKE_OPTIONS, and builds the named targets.
build() {
  local options
  read -ra options <<<"${CORTADO_CMAKE_OPTIONS:-}"
  if [[ ! -f build/CMakeCache.txt ]]; then
    options+=(-G Ninja)
  fi
  cmake -S . -B build "${options[@]}"
  cmake --build build --parallel "$(nproc)" --target "$@"
}
