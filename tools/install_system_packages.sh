#!/usr/bin/env bash
# Installs the packages named, or else the development build's, where that needs no password: as root on
# Debian or Ubuntu.
# Elsewhere the build takes spdlog's headers from PyPI, downloads Catch2, and does without ccache;
# the tests that draw pictures are skipped without Graphviz, and those of the HTML report without Chromium.
set -euo pipefail

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then exit 0; fi

[ $# -gt 0 ] || set -- g++ ccache libspdlog-dev catch2 graphviz chromium
missing=()
for package in "$@"; do
  status=$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null || true)
  [ "$status" = installed ] || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

echo "Installing ${missing[*]}"
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq || echo "Could not update the package lists; trying the old ones." >&2
apt-get install -qq -y --no-install-recommends "${missing[@]}" ||
  echo "Could not install ${missing[*]}; the build will try to do without." >&2
