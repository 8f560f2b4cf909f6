# Sourced by the benchmarks' run scripts, once they have set $root.

# TROUPE_CLUSTER names a program that is already built.
build_cluster() {
  [[ -n ${TROUPE_CLUSTER:-} ]] || "$root/scripts/build" cluster
}

# run_module REQUIREMENTS MODULE [ARGUMENT...]
run_module() {
  local venv=${XDG_CACHE_HOME:-$HOME/.cache}/troupe/bench/venv
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$1" >&2
  PYTHONPATH=$root exec "$venv/bin/python" -m "${@:2}"
}
