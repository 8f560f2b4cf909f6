# What scripts/bundle, scripts/deb and scripts/wheel share. They set $root first.

# begin_package NAME [--from BUILD FILE]: sets $build, $package, which is the file to write, and $stage, a folder
# that lasts as long as the script. Without --from it builds first, and the file is dist/NAME.
begin_package() {
  if (($# == 1)); then
    "$root/scripts/build"
    mkdir -p "$root/dist"
    build=$root/build package=$root/dist/$1
  elif (($# == 4)) && [[ $2 == --from ]]; then
    build=$3 package=$4
  else
    echo "usage: $0 [--from BUILD FILE]" >&2
    exit 2
  fi
  umask 022
  stage=$(mktemp -d)
  trap 'rm -rf "$stage"' EXIT
}

# stage_bundle FOLDER: the server, with its libraries and their licences.
stage_bundle() {
  local libraries
  cmake --install "$build" --component server --strip --prefix "$stage/installed" >/dev/null
  "$root/packaging/make-portable" "$stage/installed" "$1" >"$stage/libraries"
  cp -R "$stage/installed/." "$1"
  mapfile -t libraries <"$stage/libraries"
  "$root/packaging/gather-licences" "$1/share/doc/troupe/licences" "${libraries[@]}"
}
