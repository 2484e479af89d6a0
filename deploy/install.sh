#!/usr/bin/env bash
# Installs the locked versions into a folder of their own, which `uv run` never touches.
set -euo pipefail
usage="usage: $0 [--cuda] [--tensorrt | --jetson] [--test] [FOLDER, by default /opt/edgeface]"
project=$(realpath "$(dirname "$0")/..")
folder='' devices=() options=() jetson=false test=false
for argument; do
    case $argument in
    --cuda) devices+=(cuda) options+=(--group cuda --no-install-package onnxruntime) ;;
    --tensorrt) devices+=(tensorrt) options+=(--extra tensorrt) ;;
    --jetson) devices+=(tensorrt) options+=(--extra tensorrt --python /usr/bin/python3) jetson=true ;;
    --test) test=true ;;
    -h | --help) echo "$usage" && exit ;;
    *)
        [[ $argument != -* && -z $folder ]] || { echo "$usage" >&2 && exit 2; }
        folder=$argument
        ;;
    esac
done
folder=$(realpath -m "${folder:-/opt/edgeface}")
$test || options+=(--no-dev)

if $jetson; then
    # Looked for, not imported: it loads only beside the driver, which a container's build does not have.
    if ! /usr/bin/python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("tensorrt"))'; then
        echo "JetPack's TensorRT is missing: sudo apt install python3-libnvinfer" >&2 && exit 1
    fi
    uv venv --no-project --allow-existing --system-site-packages --python /usr/bin/python3 "$folder"
fi
# Any Python that the project supports will do, whatever .python-version says.
$jetson || options+=(--python '>=3.10,<3.15')
# The system's Python, and copies of the files: a service's user cannot read the installing user's home.
UV_PROJECT_ENVIRONMENT=$folder uv sync --project "$project" --locked --no-editable --reinstall-package edgeface \
    --compile-bytecode --no-managed-python --link-mode copy "${options[@]}"
echo "Installed $folder/bin/edgeface"

if $test; then
    for device in "${devices[@]:-cpu}"; do
        EDGEFACE_TEST_DEVICE=$device "$folder/bin/pytest" -p no:cacheprovider "$project/tests/inference/test_backends.py"
    done
fi
