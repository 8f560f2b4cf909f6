# What scripts/test-gpu and bench/gpu/run share. They set $root first.

# Whether this is the archive of `scripts/test-gpu --pack`, which has programs and no sources.
is_packed() { [[ ! -f $root/CMakeLists.txt ]]; }

# Prints an interpreter that has the module.
python_with() {
  local python
  for python in "$root/build/venv/bin/python" python3; do
    if "$python" -c "import $1" 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "Python has no $1. In a checkout, scripts/test installs it." >&2
  echo false
}

# Without a toolkit, the cuBLASLt and NCCL that came with PyTorch will do.
if is_packed; then
  for folder in $(python3 -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null); do
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder/cu13/lib:$folder/nccl/lib
  done
fi
