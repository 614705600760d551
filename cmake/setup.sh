# shellcheck shell=bash
# What apps/quickstart, tests/run and .ci/run share. Source it from the repository's root.

# shellcheck disable=SC2034
build_packages=(
  cmake g++ ninja-build protobuf-compiler libavif-dev libcli11-dev libcsv-dev libeigen3-dev
  libfmt-dev libgraphicsmagick1-dev libgtest-dev libhdf5-dev libheif-dev libjpeg-dev libleveldb-dev
  liblmdb-dev libmpg123-dev libnetpbm-dev libonnx-dev libpng-dev libprotobuf-dev libsndfile1-dev
  libstb-dev libtiff-dev libutf8proc-dev libwebp-dev nlohmann-json3-dev zlib1g-dev
  libcurl4-openssl-dev libssl-dev
)
# NCCL is not in every system's packages, so its header is fetched only where its library came so.
if [[ -e /usr/share/doc/libnccl2 ]]; then
  build_packages+=(libnccl-dev)
fi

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

# Configures build/ for these GPU architectures, or for the default ones if the first argument is
# empty, and builds the targets that follow. Options in $CORTADO_CMAKE_OPTIONS have the last word.
build() {
  local options=(-UCORTADO_CUDA_ARCHITECTURES) chosen
  [[ -z $1 ]] || options=("-DCORTADO_CUDA_ARCHITECTURES=$1")
  if [[ ! -f build/CMakeCache.txt ]]; then
    options+=(-G Ninja)
    [[ " ${CXXFLAGS:-}" == *" -O"* ]] || options+=(-DCMAKE_BUILD_TYPE=Quick)
  fi
  read -ra chosen <<<"${CORTADO_CMAKE_OPTIONS:-}"
  cmake -S . -B build "${options[@]}" "${chosen[@]}"
  cmake --build build --parallel "$(nproc)" --target "${@:2}"
}
