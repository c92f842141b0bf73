# Sets up qemu and a root folder for programs for AArch64. The scripts for Arm source it from the repository's root.

. scripts/cross.sh
triple=aarch64-unknown-linux-gnu
set_up qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross llvm-22

root=$PWD/target/arm/root
if [ ! -d "$root" ]; then
    apt=$PWD/target/arm/apt
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    for action in update "install --yes --download-only --no-install-recommends libllvm22 python3"; do
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$apt" \
            -o Dir::State::Lists="$apt/lists" -o Dir::State::status=/dev/null $action
    done
    for package in "$apt"/archives/*.deb; do dpkg --extract "$package" "$root.new"; done
    mv "$root.new" "$root"
    rm -r "$apt"
fi
export QEMU_LD_PREFIX="$root"
