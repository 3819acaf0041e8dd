#!/usr/bin/env bash
# Makes BASE/peers/NAME: a venv that sees the packages of the venv BASE, torch and rlhf_ext among
# them, and adds those of requirements/NAME.txt. Lines marked "# alone" go in without their
# dependencies, which would pull in CUDA-only packages or another torch.
set -euo pipefail
base=${1:?usage: peer_venv.sh BASE NAME}
venv=$base/peers/${2:?usage: peer_venv.sh BASE NAME}
requirements=$(dirname "$0")/../requirements/$2.txt
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$base/bin/python" -m venv --clear --without-pip "$venv"
echo "import site; site.addsitedir(r'$(packages "$base")')" >"$(packages "$venv")/base.pth"
install=("$venv/bin/python" -m pip install -q --no-warn-conflicts)
# DeepSpeed builds against the torch that is installed, and would otherwise look for a GPU.
DS_BUILD_OPS=0 DS_ACCELERATOR=cpu "${install[@]}" --no-build-isolation -r <(grep -v '# alone' "$requirements")
if grep -q '# alone' "$requirements"; then
  "${install[@]}" --no-deps -r <(grep '# alone' "$requirements")
fi
