#!/usr/bin/env bash
# run_sanitized.sh PYTHON BUILD [PYTEST_ARGS...] runs tests on the sanitized extension in BUILD/torchtrace.
set -euo pipefail
python=$1 build=$(realpath "$2")
shift 2
[ $# -gt 0 ] || set -- tests/conformance tests/python/test_{fusion,native,process,leaks}.py -k "not flat"

# The package is made of links to the checkout's files, around the other extension.
find "$build/torchtrace" -type l -delete
find torchtrace -type f ! -name '*.so' ! -name '*.so.torch' ! -name '*.pyc' | while read -r file; do
  mkdir -p "$build/$(dirname "$file")"
  ln -s "$PWD/$file" "$build/$file"
done

# CPython and LibTorch free little at exit, so leaks are left to test_leaks.py. PYTHONMALLOC shows ASan each
# Python object. The stack is measured by its addresses, so variables have to stay on it.
export ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0:abort_on_error=1
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
export OMP_WAIT_POLICY=passive PYTHONMALLOC=malloc PYTHONPATH=$build PYTHONSAFEPATH=1
[ ! -x "$build/unit_tests" ] || "$build/unit_tests"

# Python is not linked to either, and ASan can only intercept C++ exceptions if libstdc++ is there at the start.
LD_PRELOAD=$(ldd "$build"/torchtrace/_C*.so | awk '/libasan|libstdc\+\+/ { print $3 }' | xargs)
export LD_PRELOAD
"$python" -c "import torchtrace; assert torchtrace._C.__file__.startswith('$build/')"
"$python" -m pytest -o pythonpath=benchmarks --capture=sys "$@"
