# What scripts/test-gpu and bench/gpu/run share. They set $root first.

# Whether this is the archive of `scripts/test-gpu --pack`, which has programs and no sources.
is_packed() { [[ ! -f $root/CMakeLists.txt ]]; }

# Prints an interpreter that has the module, or failing that python3.
python_with() {
  if "$root/build/venv/bin/python" -c "import $1" 2>/dev/null; then
    echo "$root/build/venv/bin/python"
  else
    python3 -c "import $1" 2>/dev/null || echo "Python has no $1. In a checkout, scripts/test installs it." >&2
    echo python3
  fi
}

# The results hold characters beyond ASCII, whatever the machine's locale.
export PYTHONUTF8=1

# Without a toolkit, the cuBLASLt and NCCL that came with PyTorch will do.
if is_packed; then
  for folder in $(python3 -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null); do
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder/cu13/lib:$folder/nccl/lib
  done
fi
