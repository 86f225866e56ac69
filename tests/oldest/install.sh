#!/bin/bash
# Makes the environment of `make test-oldest`: its own torch, and links to the other packages of an existing one.
#   install.sh torch TARGET VERSION    needs only the network, so it can run beside the main install
#   install.sh link TARGET SOURCE
set -euo pipefail
cd "$(dirname "$0")/../.."
target=$(realpath -m "$2")

case $1 in
torch)
    "${PYTHON:-python3}" -m venv --clear "$target"
    # Each release of torch has its own idea of setuptools.
    "$target/bin/pip" install --quiet --no-compile --constraint <(grep -Ev '^(torch|setuptools)==' constraints.txt) \
        "torch==$3" 'setuptools>=77'
    # Compiles the modules that are used once, and not in every test process. It warns that numpy is not linked yet.
    "$target/bin/python" -W ignore -c 'import torch._inductor.compile_fx, torch.distributed.fsdp'
    ;;
link)
    source=$(realpath "$3")
    rm -rf "$target/linked" "$target/deepspeed"
    mkdir "$target/linked" "$target/deepspeed"
    ln -s "$source"/lib/python*/site-packages/* "$target/linked"
    # A run must work without DeepSpeed. The tests of ZeRO put this folder on PYTHONPATH.
    mv "$target"/linked/deepspeed* "$target/deepspeed"
    echo "import site; site.addsitedir('$target/linked')" >"$(echo "$target"/lib/python*/site-packages)/linked.pth"
    for program in accelerate pytest shardwise; do
        sed "s|$source/bin/|$target/bin/|" "$source/bin/$program" >"$target/bin/$program"
        chmod +x "$target/bin/$program"
    done
    ln -sf "$source/bin/ninja" "$target/bin"
    ;;
esac
