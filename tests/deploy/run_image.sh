#!/bin/sh
# Builds the CPU image on a fresh Debian root, and has it answer a chat as its own user, on a
# read-only root and with no network but loopback. It needs root, debootstrap and buildah, and no
# registry. Without a container runtime, set BUILDAH_ISOLATION=chroot.
#
# From the repository's root: tests/deploy/run_image.sh MODEL_FOLDER [OPTIONS OF BUILDAH BUILD]
set -eu
model=$(realpath "$1")
shift
base=localhost/debian-python:bookworm
image=localhost/truedraft:cpu

if ! buildah inspect --type image $base >/dev/null 2>&1; then
    root=$(buildah from scratch)
    debootstrap --variant=minbase \
        --include=ca-certificates,python-is-python3,python3-dev,python3-venv \
        bookworm "$(buildah mount "$root")"
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$root"
    buildah commit --rm "$root" $base
fi
buildah build --layers --pull-never -f deploy/Dockerfile.cpu -t $image --build-arg BASE=$base "$@" .

container=$(buildah from --pull-never $image)
volumes=$(mktemp -d)
trap 'buildah rm "$container" >/dev/null; rmdir "$volumes"' EXIT
root=$(buildah mount "$container")
mkdir "$root/model"
(cd "$root" && touch etc/hosts etc/hostname etc/resolv.conf)  # Mount points.

# The first lines run here, in namespaces of their own, and the others in the container.
unshare --mount --net sh -es "$container" "$root" "$model" "$volumes" <<'OUTSIDE'
ip link set lo up
mount -t tmpfs tmpfs "$4"
install --directory --owner 10001 --group 10001 "$4/cache" "$4/tmp" "$4/shm"
mount -t tmpfs -o mode=755 tmpfs "$2/run"  # buildah keeps a file there.
mount -o remount,bind,ro "$2"
buildah run --network host --volume "$3:/model:ro" --volume "$4/cache:/cache" \
    --volume "$4/tmp:/tmp" --volume "$4/shm:/dev/shm" "$1" sh -ec '
test "$(id -u)" = 10001
findmnt --noheadings --output OPTIONS / | grep -q ^ro,
export TRUEDRAFT_API_KEY=$(python -c "import secrets; print(secrets.token_hex())")
truedraft serve --model /model --host 0.0.0.0 2>log &
server=$!
until grep -q Serving log; do kill -0 $server || { cat log; exit 1; }; sleep 1; done
truedraft generate --server 127.0.0.1:50051 --max-tokens 24 "Name three rivers."
kill $server
wait $server
cat log
' </dev/null
OUTSIDE
echo "The image answered."
